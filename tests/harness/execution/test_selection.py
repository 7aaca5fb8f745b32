import pytest

from opparity.models.catalog.documented import DOCUMENTED


def test_list_defaults_to_the_documented_suite_and_a_selector_searches_all(cli):
    assert cli("list").split() == list(DOCUMENTED)
    assert "sin/dtype=f16,shape=256x256,data=every" in cli("list", "sin").split()
    assert len(cli("list", "--suite=documented", "floor/dtype=f16").split()) == 16


@pytest.mark.slow
def test_a_random_case_can_be_rerun_by_its_id(cli, statuses):
    ids = cli("list", "--suite=random", "--seed=3", "--count=6").split()
    assert len(ids) == 6 and cli("list", ids[4]).split() == [ids[4]]
    output = cli("check", "--suite=random", "--seed=3", "--count=6", "--json=all.json", expect=1)
    failing_id = next(case for case, status in statuses("all.json").items() if status != "pass")
    assert failing_id in output
    cli("check", failing_id, "--json=one.json", expect=1)
    assert statuses("one.json") == {failing_id: statuses("all.json")[failing_id]}
    invalid_id = "avg_pool2d/dtype=f99,shape=2,seed=1"
    assert f"{invalid_id} is not a valid case id" in cli("list", invalid_id, expect=2)


def test_a_large_case_is_exported_shape_only_but_compared_on_its_data(cli, statuses):
    id_template = "avg_pool2d/dtype=f32,shape=2x3x300x300,{},seed=1"
    expected = {
        id_template.format("kernel=2"): "pass",
        id_template.format("kernel=301"): "bad-case",
        "logaddexp/dtype=f32,shape=600x600,data=large,seed=1": "mismatch",
    }
    cli("check", *expected, "--json=r.json", expect=1)
    assert statuses("r.json") == expected


def test_a_shape_only_case_that_divides_by_its_zero_inputs_is_not_a_bad_case(cli, statuses):
    case = "fmod/dtype=i64,shape=600x600,seed=1"
    cli("check", case, "--opset=9", "--json=r.json", expect=1)
    assert statuses("r.json") == {case: "export-unsupported"}


@pytest.mark.parametrize(
    ("args", "fragment"),
    [
        (["avg_pol2d"], "did you mean 'avg_pool2d'?"),
        (["floor/dtype=f16,form=out,data=nans"], "no case has all of"),
        (["--suite=sampling", "floor"], "no op matches 'floor'"),
        (["missing.py"], "cannot read missing.py"),
        (["--runtime=onnxruntim"], "did you mean 'onnxruntime'?"),
        (["--runtime=onnxruntime:cuda"], "pip install onnxruntime-gpu"),
        (["--baseline=nowhere"], "there is no baseline at nowhere"),
        (["--shard=3/2"], "not I/N"),
    ],
)
def test_an_invalid_argument_prints_one_error_and_exits_with_2(cli, args, fragment):
    output = cli("check", *args, expect=2)
    assert fragment in output and output.count("Error") == 1


@pytest.mark.parametrize(
    ("cases", "fragment"),
    [
        ("[", "SyntaxError"),
        ("1 / 0", "cases.py, line 5: ZeroDivisionError"),
        ("exit(0)", "SystemExit"),
        ("None", "must define CASES"),
        ("[]", "CASES is empty"),
        ("[torch.floor]", "CASES[0] must be a Case, got builtin_function_or_method"),
        ("[Case('a', abs, ())] * 2", "two cases are named a"),
    ],
)
def test_the_error_for_an_invalid_case_file_names_the_cause(cli, case_file, cases, fragment):
    assert fragment in cli("list", case_file(cases), expect=2)


def test_a_file_named_like_an_op_is_not_run(cli, tmp_path):
    (tmp_path / "log").write_text("raise SystemExit('it ran')")
    assert "log/dtype=f32,shape=16x16" in cli("list", "log").split()
    assert "it ran" in cli("list", "./log", expect=2)


def test_a_case_file_may_have_crlf_and_a_byte_order_mark(cli, case_file, tmp_path):
    path = tmp_path / case_file("[Case('é', abs, ()), Case('b', abs, ())]")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("list", path.name, "é") == "é\n"


@pytest.mark.slow
def test_a_case_file_may_register_custom_ops(cli, case_file, statuses):
    prelude = (
        "@torch.library.custom_op('custom::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n    return x * 2\n"
        "twice.register_fake(torch.empty_like)"
    )
    cases = case_file("[Case('twice', twice, (torch.ones(2),))]", prelude=prelude)
    assert "custom.twice" in cli("check", cases, "--json=r.json", "--no-batch", expect=1)
    assert statuses("r.json") == {"twice": "export-unsupported"}


def test_shards_are_balanced_stable_and_cover_every_case(cli):
    shards = [cli("list", f"--shard={index}/3").split() for index in (1, 2, 3)]
    assert sorted(map(len, shards)) == [33, 33, 34]
    assert sorted(case for shard in shards for case in shard) == sorted(DOCUMENTED)
    subset_shard = cli("list", "--suite=documented", "[!l]*", "--shard=1/3").split()
    assert len(set(subset_shard) & set(shards[0])) >= 28
