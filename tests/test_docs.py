"""Tests of the manual's links, code blocks and generated pages.

`python` and `sh` blocks are executed. The commands in a `console` block are only parsed, unless
they follow a `$ ` prompt: then they are executed, and must print the output that is shown.
"""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import opparity
from opparity.cli import main
from opparity.export.repair.repair_set import get_all_repairs

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def read_code_blocks(page):
    return [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]


def read_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


def build_line_pattern(expected_line):
    """Return a regular expression for one line of the output that a page shows.

    `...` matches any text. In a line with a decimal number, such as a version or a tensor element,
    each number matches any number, because those depend on the environment and the processor.
    """
    number = r"-?\d+(?:\.\d+)*"
    wildcards = rf"(\.\.\.|{number})" if re.search(r"\d\.\d", expected_line) else r"(\.\.\.)"
    parts = re.split(wildcards, " ".join(expected_line.split()))
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = [".*" if wildcard == "..." else number for wildcard in parts[1::2]]
    return "".join(parts)


def assert_output_contains(output, expected_lines):
    """Assert that `output` contains each of `expected_lines`, in order."""
    actual_lines = (" ".join(line.split()) for line in output.splitlines())
    for expected_line in expected_lines:
        if expected_line.strip() not in ("", "..."):
            pattern = build_line_pattern(expected_line)
            assert any(re.fullmatch(pattern, line) for line in actual_lines), (
                f"{expected_line!r} is missing from:\n{output}"
            )


def verify_transcript(transcript, python):
    """Run each command that follows a `$ ` prompt in `transcript`, and verify its output."""
    exit_status = None
    for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, *expected_lines = entry.splitlines()
        match shlex.split(command):
            case ["opparity", *args]:
                result = CliRunner().invoke(main, args)
                output, exit_status = result.output, result.exit_code
                assert exit_status in (0, 1), output
            case ["python", script]:
                output = python(script)
            case ["cat", path]:
                output = Path(path).read_text()
            case ["echo", "$?"]:
                output = str(exit_status)
            case _:
                pytest.fail(f"unsupported command in a transcript: {command}")
        assert_output_contains(output, expected_lines)


def apply_diff(diff, path):
    """Apply `diff`, which is one hunk without a header, to the file at `path`."""
    lines = diff.splitlines(keepends=True)
    old_text = "".join(line[1:] for line in lines if line[0] != "+")
    new_text = "".join(line[1:] for line in lines if line[0] != "-")
    assert path.read_text().count(old_text) == 1
    path.write_text(path.read_text().replace(old_text, new_text))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    html = MarkdownIt().render(page.read_text())
    for path, anchor in re.findall(r'(?:href|src)="([^"#:]*)(?:#([^"]+))?"', html):
        linked_path = page.parent / path if path else page
        assert linked_path.exists(), path
        if anchor:
            assert anchor in read_anchors(linked_path), f"{path}#{anchor}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, python):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "returned").mkdir()
    for block in read_code_blocks(page):
        if block.info == "python":
            exec(block.content, {"__name__": "__main__"})
        elif block.info == "console":
            verify_transcript(block.content, python)
        for line in re.findall(r"^opparity (.*)", block.content, re.MULTILINE):
            command, *args = shlex.split(line, comments=True)
            if block.info == "sh":
                result = CliRunner().invoke(main, [command, *args])
                assert result.exit_code in (0, 1), result.output
            else:
                main.commands[command].make_context(command, args)


@pytest.mark.slow
@pytest.mark.usefixtures("cli")
def test_tutorial_shows_real_output(tmp_path, python):
    model_path = Path(shutil.copy(ROOT / "examples/small_model.py", tmp_path))
    for block in read_code_blocks(TUTORIAL):
        if block.info == "console":
            verify_transcript(block.content, python)
        elif block.info == "diff":
            apply_diff(block.content, model_path)
        elif block.info == "python":
            # A block is either a new file, named in its first line, or an excerpt of the model.
            if file_name := re.match(r"# (\w+\.py)\n", block.content):
                (tmp_path / file_name[1]).write_text(block.content)
            else:
                assert block.content in model_path.read_text()


@pytest.mark.parametrize(
    ("script", "page"), [("support_table.py", "support.md"), ("api_reference.py", "api.md")]
)
def test_generated_page_is_current(python, script, page):
    assert python(ROOT / "docs" / script) == (ROOT / "docs" / page).read_text(), "run `make docs`"


def test_api_reference_covers_all_public_names():
    names = [name for name in opparity.__all__ if name != "export"]
    names += [f"export.{name}" for name in opparity.export.__all__]
    headings = re.findall(r"^### opparity\.(.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(headings) == sorted(names)


def test_every_repair_is_documented():
    text = (ROOT / "docs/repairs.md").read_text().partition("## What is not repaired")[0]
    rows = re.findall(r"^\| `([\w-]+)` \| (.*?) \|", text, re.MULTILINE)
    assert dict(rows) == {name: repair.description for name, repair in get_all_repairs().items()}


def test_troubleshooting_quotes_real_messages():
    string_literals = "\n".join(
        node.value
        for package in ("compare", "export", "harness", "models")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    symptoms = re.findall(
        r"^\|(.*?)\|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE
    )
    quotes = re.findall(r'"(.*?)"', "\n".join(symptoms))
    assert quotes
    assert [quote for quote in quotes if quote not in string_literals] == []
