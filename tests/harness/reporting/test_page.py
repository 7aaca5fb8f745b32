"""The HTML report, tested in Chromium."""

import json
import os
import random
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

ID_WITH_MARKUP = "x/</script><img src=x onerror=\"document.title='run'\">`|[a](b)[red]&'#%"
PHONE_VIEWPORT = {"width": 375, "height": 700}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, tmp_path):
    context, errors = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open_url(url=None):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: "p.html" in request.url or errors.append(request))
        page.goto(url or (tmp_path / "p.html").as_uri())
        page.wait_for_selector("#matrix table")
        return page

    yield open_url
    context.close()
    assert errors == []


def make_row(case, status="pass", exporter="dynamo", **fields):
    target = {"exporter": exporter, "opset": None, "runtime": "onnxruntime"}
    case_fields = {"case": case, "op": case.partition("/")[0], "status": status}
    return {**case_fields, **target, "detail": "`reason`", **fields}


def generate_catalog_rows():
    """Yield catalog-like rows: many ops ending in `ne`, a float16 note and a few mismatches."""
    ops = ["adaptive_avg_pool2d", "avg_pool2d", "ne", *(f"a{i:03}_affine" for i in range(60))]
    for exporter in ("dynamo", "torchscript", "repaired"):
        for op in ops:
            for dtype in ("f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool"):
                note = {"note": "float16 ran in float32"} if dtype == "f16" else {}
                for kernel in range(60 if op == "avg_pool2d" else 2):
                    is_failing_cell = (op, dtype, exporter) == ("avg_pool2d", "f32", "dynamo")
                    is_mismatch = is_failing_cell and kernel < 9
                    case = f"{op}/dtype={dtype},kernel={kernel},ceil_mode={kernel % 2}"
                    yield make_row(case, "mismatch" if is_mismatch else "pass", exporter, **note)


def write_results(path, rows, **header):
    document = {"format": 1, "environment": {"torch": "1"}, "complete": True, "results": list(rows)}
    path.write_text(json.dumps(document | header))


@pytest.fixture
def page(cli, open_page, tmp_path):
    write_results(tmp_path / "r.json", generate_catalog_rows())
    cli("report", "r.json", "--html=p.html", expect=1)
    return open_page()


def get_cell_labels(page):
    return page.locator("td button").evaluate_all(
        "buttons => buttons.map(button => button.ariaLabel)"
    )


def search_cells(page, query):
    page.fill("#search", query)
    return get_cell_labels(page)


def test_search_accepts_op_aliases_dtypes_statuses_and_selectors(page):
    mismatch_label = "avg_pool2d, f32, dynamo: 9 mismatch of 60"
    assert search_cells(page, "avg_pool2d float32")[0] == mismatch_label
    assert all(", f32, " in label for label in get_cell_labels(page))
    assert (
        search_cells(page, "torch.nn.AvgPool2d")[0]
        == search_cells(page, "AvgPool2d")[0]
        == mismatch_label
    )
    assert {label.split(", ")[2][:6] for label in search_cells(page, "avg_pool2d dynamo")} == {
        "dynamo"
    }
    assert search_cells(page, "mismatch") == [f"{mismatch_label}; 9 match the filter"]
    assert search_cells(page, "ne")[0].startswith("ne, ")
    assert len(search_cells(page, "opparity check '*pool2d/ceil_mode=1,dtype=f16'")) == 6
    assert search_cells(page, "avg_pool2d/dtype=f32,kernel=1,ceil_mode=1")[0].endswith(
        "1 match the filter"
    )
    assert search_cells(page, "[(") == [] and page.inner_text("#match-count").startswith("0 of")


def test_a_filter_does_not_change_the_status_of_a_failing_cell(page):
    page.select_option("#status", "pass")
    search_cells(page, "avg_pool2d f32 dynamo")
    cell = page.locator("td button").first
    assert (cell.inner_text(), cell.get_attribute("class")) == ("≠ 9/60\n51 match", "failure")
    cell.click()
    expect(page.locator("dialog")).to_contain_text("hides 9 more cases here, of which 9 fail")


def test_a_link_reopens_the_view_and_back_closes_the_dialog(page, open_page):
    labels = search_cells(page, "mismatch")
    page.locator("td button").click()
    assert open_page(page.url).locator("dialog article").count() == 9
    page.locator("article h3 a").nth(2).click()
    linked_page = open_page(page.url)
    assert (
        "kernel=2," in linked_page.inner_text("dialog article")
        and get_cell_labels(linked_page) == labels
    )
    linked_page.click("#close")
    expect(linked_page.locator("dialog")).to_be_hidden()
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#search")).to_have_value("mismatch")
    assert get_cell_labels(page) == labels


def test_a_card_has_the_other_targets_and_a_command_to_copy(page):
    search_cells(page, "mismatch")
    page.locator("td button").click()
    card = page.locator("dialog article").first
    assert card.locator(".other-targets a").all_inner_texts() == [
        "torchscript ✓ pass",
        "repaired ✓ pass",
    ]
    assert card.locator(".detail code").inner_text() == "reason" and "`" not in card.inner_text()
    card.get_by_role("button", name="Copy").click()
    expect(card).to_contain_text("Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "opparity check 'avg_pool2d/dtype=f32,kernel=0,ceil_mode=0'"
    assert "differs from eager" in page.inner_text("#legend") and "blank" in page.inner_text(
        "#legend"
    )


def test_keyboard_navigation_keeps_the_focused_element_visible(page):
    page.set_viewport_size({"width": 700, "height": 600})
    search_cells(page, "avg_pool2d")
    page.focus("#status")
    assert page.locator("td button[tabindex='0']").count() == 1
    for key in ("Tab", "ArrowDown", "End", "ArrowUp", *["ArrowLeft"] * 20):
        page.keyboard.press(key)
    focused_cell, op_header_box = (
        page.locator(":focus"),
        page.locator("tbody th").first.bounding_box(),
    )
    assert focused_cell.get_attribute("aria-label").startswith("avg_pool2d, f64, dynamo")
    assert focused_cell.bounding_box()["x"] >= op_header_box["x"] + op_header_box["width"]
    expect(page.locator(".target span").first).to_be_in_viewport(ratio=1)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Show more").last.click()
    assert "kernel=50," in page.inner_text(":focus")
    expect(page.locator("#close")).to_be_in_viewport()
    page.keyboard.press("Escape")
    expect(page.locator(":focus")).to_have_attribute(
        "title", "avg_pool2d, f64, dynamo: 60 pass of 60"
    )


def test_on_a_phone_op_names_are_not_clipped_and_typing_does_not_shift_the_layout(page):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.evaluate("scrollTo(0, 200)")
    boxes = []
    for query in ("", "a", "adaptive", "no such term"):
        search_cells(page, query)
        boxes.append([page.locator(selector).bounding_box() for selector in ("#search", "#matrix")])
        assert page.locator("tbody th").evaluate_all(
            "headers => headers.every(header => header.scrollWidth <= header.clientWidth)"
        )
    assert all(query_boxes == boxes[0] for query_boxes in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]


def test_changes_are_grouped_by_cause_and_highlighted_in_the_matrix(cli, open_page, tmp_path):
    old_rows = [catalog_row | {"status": "pass"} for catalog_row in generate_catalog_rows()]
    old_rows += [
        make_row("a/removed"),
        make_row("a/fixed", "crash"),
        make_row("known/1", "mismatch"),
        make_row(ID_WITH_MARKUP),
    ]
    new_rows = [
        *generate_catalog_rows(),
        make_row("a/fixed"),
        make_row("known/1", "mismatch"),
        make_row(ID_WITH_MARKUP, "crash"),
    ]
    new_rows += [make_row(f"new{i}/1", "export-error", detail=f"cause {i}") for i in range(70)]
    write_results(tmp_path / "old.json", old_rows)
    write_results(tmp_path / "new.json", new_rows, environment={"torch": "2"})
    cli("diff", "old.json", "new.json", "--html=p.html", expect=1)
    page = open_page()
    assert "torch 1 -> 2" in page.inner_text("body > header")
    assert "9 results of avg_pool2d" in page.locator(".cause").first.inner_text()
    assert page.locator("#matrix").bounding_box()["y"] < 500
    labels = search_cells(page, "regressed")
    assert [label.split("; ")[1] for label in labels] == ["9 regressed", "1 regressed"]
    assert page.locator("td .failing-change").count() == 2
    assert search_cells(page, "known") and page.locator("td .failing-change").count() == 0
    assert "1 gone; 1 fixed" in search_cells(page, "fixed")[0]
    page.locator(".cause").nth(1).click()
    page.click("article h3 a")
    linked_page = open_page(page.url)
    card_text = linked_page.inner_text("article")
    assert ID_WITH_MARKUP in card_text and "pass -> crash" in card_text
    assert linked_page.locator("img").count() == 0 and linked_page.title().startswith("opparity")


def test_an_incomplete_run_is_shown_as_a_failure(cli, open_page, tmp_path):
    write_results(
        tmp_path / "r.json", [make_row("a/1")], complete=False, notes=["The run was interrupted."]
    )
    cli("report", "r.json", "--html=p.html", expect=2)
    page = open_page()
    assert page.get_attribute("#summary", "class") == "failure"
    assert "may have failed. The run was interrupted." in page.inner_text("body > header")


def test_a_scan_shows_the_model_section_first(cli, open_page, root):
    cli("scan", f"{root}/examples/small_model.py:build", "--html=p.html", expect=1)
    page = open_page()
    text = page.inner_text("#models")
    assert "mismatch" in text and "first failure is at head.pool (" in text and "to_onnx(" in text
    failing_calls = page.locator("#models li").all_inner_texts()
    assert len(failing_calls) == 2 and all("small_model.py:" in call for call in failing_calls)
    tooltips = page.locator("#models svg .failure-marker title").all_text_contents()
    assert [tooltip.partition(":")[0] for tooltip in tooltips] == ["head.pool", "head.doubtful"]
    assert "Only these input sizes" in page.inner_text("#unchecked")
    assert (
        page.locator("#unchecked").bounding_box()["y"] < page.locator("#matrix").bounding_box()["y"]
    )


def test_a_scan_of_a_file_shows_the_layer_ranking_and_the_float32_nodes(cli, open_page, tmp_path):
    row = {"case": "model", "op": "model", "exporter": "file", "opset": None, "sizes": "2x3"}
    row |= {"runtime": "onnxruntime", "status": "mismatch", "detail": "d", "where": "b"}
    row["layer_errors"] = [["a", 40, ["n1"]], ["b", 3.5, [ID_WITH_MARKUP]], ["c", 300, []]]
    row["float32_nodes"] = ["n1", "n2"]
    scope = {"sources": [], "selectors": [], "shard": None, "digest": ""}
    run = {"format": 1, "environment": {}, "complete": True, "scope": scope, "results": [row]}
    (tmp_path / "r.json").write_text(json.dumps(run))
    cli("report", "r.json", "--html=p.html", expect=1)
    page = open_page()
    assert page.locator("#models ol strong").all_inner_texts() == ["b", "a", "c"]
    markers = page.locator("#models svg .failure-marker title")
    assert markers.all_text_contents() == ["b: SNR 3.5 dB"]
    assert '["n1","n2"]' in page.inner_text("#models") and page.title() != "run"


def test_plots_have_a_caption_failure_markers_and_tick_labels(cli, open_page):
    selectors = ["logsigmoid/dtype=f32,data=large", "max_pool2d/dtype=f32,data=some_nan"]
    cli("check", *selectors, "--html=p.html", expect=1)
    page = open_page()
    for query, caption in (("logsig", "Error against"), ("pool", "Mismatch positions")):
        search_cells(page, query)
        page.locator("td button").first.click()
        figure = page.locator("dialog figure").first
        assert caption in figure.inner_text() and figure.locator(".failure-marker").count() > 0
        assert figure.locator("text").count() > 6
        page.keyboard.press("Escape")
        expect(page.locator("dialog")).to_be_hidden()


@pytest.mark.slow
def test_a_page_of_the_whole_catalog_stays_under_5_mb(cli, root, tmp_path):
    rng, rows = random.Random(0), []
    for path in root.glob("baselines/*/*.txt"):
        for case, status in map(str.split, path.read_text().splitlines()):
            numbers = [f"{rng.gauss():.4g}" for _ in range(24)]
            fields = {
                "detail": f"worst at {numbers[:4]}",
                "plot": {"inputs": numbers, "errors": numbers},
            }
            rows.append(
                make_row(case, status, path.parent.name, **fields if status == "mismatch" else {})
            )
    write_results(tmp_path / "r.json", rows)
    cli("report", "r.json", "--html=p.html", expect=1)
    assert len(rows) > 80_000 and (tmp_path / "p.html").stat().st_size < 5e6
