import re
import shutil
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.utils import canonicalize_name

PREFIX_BY_DIRECTORY = {
    "harness": "",
    "models": "models/",
    "export": "export/",
    "compare": "compare/",
}


@pytest.mark.slow
def test_wheel_contains_every_file_and_is_not_shadowed_by_user_modules(
    root, tmp_path, python, statuses
):
    source, expected = tmp_path / "source", set()
    for directory, prefix in PREFIX_BY_DIRECTORY.items():
        shutil.copytree(
            root / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__")
        )
        files = (path for path in (source / directory).rglob("*") if path.is_file())
        expected |= {f"opparity/{prefix}{path.relative_to(source / directory)}" for path in files}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir=dist", source)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")
    for name in PREFIX_BY_DIRECTORY:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported a user module')")
    command = ["-m", "opparity", "check", "--suite=documented", "avg_pool1d", "--html=page.html"]
    python(*command, "--exporter=repaired", "--json=results.json", PYTHONPATH=tmp_path / "site")
    assert list(statuses("results.json").values()) == ["pass"]


def test_each_imported_package_is_declared_with_a_lower_bound(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {
        canonicalize_name(requirement.partition(">=")[0])
        for requirement in requirements
        if ">=" in requirement
    }
    source = "\n".join(
        path.read_text() for name in PREFIX_BY_DIRECTORY for path in (root / name).rglob("*.py")
    )
    imported = set(
        re.findall(r"^ *(?:from|import) (\w+)(?:[\w.]* import |[\w.]*$|.* as )", source, re.M)
    )
    providers = packages_distributions()
    packages = imported - sys.stdlib_module_names - {"opparity"}
    assert {"onnx_ir", "google"} <= packages
    undeclared = [
        name for name in packages if declared.isdisjoint(map(canonicalize_name, providers[name]))
    ]
    assert undeclared == []
