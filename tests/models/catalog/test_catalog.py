import platform
import re
from collections import Counter
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

from opparity.baseline.store import read_baseline
from opparity.core.settings import EAGER_ENVIRONMENT
from opparity.core.targets import Target
from opparity.models.catalog import suites, validity
from opparity.models.catalog.builder import build_case, is_valid_call
from opparity.models.catalog.documented import DOCUMENTED
from opparity.models.catalog.suites import generate_random_ids, get_suite_ids
from opparity.models.eager_runner import run_eager
from opparity.models.families import FAMILIES, FAMILY_BY_OP, build_case_spec
from opparity.models.families.elementwise_ops import OPS, UNARY, OpSpec
from opparity.models.ids import get_op_name, split_id, strip_data_key
from opparity.models.selectors import match_selector

# Ops that torch tags pointwise and the catalog omits, keyed by reason.
EXCLUDED_OP_PATTERNS = {
    "a gradient, not a public op": ".*_backward",
    "private": "_.*",
    "copies or converts, and computes nothing": "clone|conj|copy|fill",
    "complex-valued": "complex|polar|imag|real",
    "reduces to one bool": "equal",
    "draws random numbers": "native_dropout|rrelu_with_noise.*",
}
# The first random ids that release 0.1.0 generates for seed 7.
FIRST_IDS_OF_SEED_7 = [
    "erfc/dtype=f64,shape=1x2x9x2,data=infinities,seed=40260662",
    "lerp/dtype=f32,shape=2,third=1.0,form=inplace,data=specials,seed=677129422",
    "avg_pool2d/dtype=f64,shape=2x2x8x7,kernel=1x2,stride=2,data=repeats,seed=852958473",
]


@pytest.fixture(scope="module")
def ids():
    return get_suite_ids("all")


def test_documented_suite_has_100_cases():
    case_counts = Counter(
        "pool" if "pool" in case else get_op_name(case) for case in set(DOCUMENTED)
    )
    assert case_counts == {"pool": 21, "floor": 32, "rsqrt": 29, "grid_sampler_3d": 18}


def test_catalog_has_every_op_and_its_ids_need_no_quoting(ids):
    assert {get_op_name(case) for case in ids} == FAMILY_BY_OP.keys()
    assert all(re.fullmatch(r"\w+/[\w=,.+-]+", case) for case in ids)
    assert Counter(ids.values())["documented"] == 100


@pytest.mark.pinned
def test_baselines_contain_exactly_the_catalog_ids(ids, root):
    for baseline in read_baseline(root / "baselines").values():
        assert baseline.statuses.keys() == ids.keys()
        assert "bad-case" not in baseline.statuses.values()


def test_cases_that_share_an_export_differ_only_in_data(ids):
    signatures = {}
    for case in ids:
        spec = build_case_spec(case)
        signature = (
            spec.source,
            spec.prepare_source,
            [[(x.shape, x.dtype) for x in input_set] for input_set in spec.input_sets],
        )
        assert signatures.setdefault(strip_data_key(case), signature) == signature


def test_every_op_that_torch_tags_pointwise_is_covered():
    names = {
        name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    }
    pointwise = set()
    for name in names:
        packet, _, overload = name.partition(".")
        if (
            torch.Tag.pointwise
            in getattr(getattr(torch.ops.aten, packet), overload or "default").tags
        ):
            pointwise.add(packet)
    base_names = {re.sub("^special_|(?<!_)_$", "", name) for name in pointwise}
    excluded = re.compile("|".join(EXCLUDED_OP_PATTERNS.values()))
    assert len(base_names) > 150
    assert {
        name for name in base_names - FAMILY_BY_OP.keys() if not excluded.fullmatch(name)
    } == set()


def test_every_special_function_activation_and_pool_is_covered():
    def normalize_names(names):
        return {name.replace("_", "").lower() for name in names}

    assert set(torch.special.__all__) <= FAMILY_BY_OP.keys()
    assert normalize_names(torch.nn.modules.pooling.__all__) == normalize_names(
        FAMILIES["pooling"].ops
    )
    # Softmax2d is softmax over the channels.
    activations = normalize_names(torch.nn.modules.activation.__all__) - normalize_names(
        FAMILY_BY_OP
    )
    assert activations == {"softmax2d"}


def test_each_unary_op_gets_every_float16_value(ids):
    float16_ops = {get_op_name(case) for case in ids if split_id(case)[1]["dtype"] == "f16"}
    unary_ops = {name for name, op in OPS.items() if op.operands == UNARY} & float16_ops
    assert {get_op_name(case) for case in ids if case.endswith("data=every")} == unary_ops
    (x,) = build_case("floor/dtype=f16,shape=256x256,data=every").inputs
    assert len(x.view(torch.int16).unique()) == 2**16


def test_two_operands_cover_every_pair_of_values():
    x, y = build_case("add/dtype=f32,shape=16x16,data=ties").inputs
    assert len(set(zip(x.flatten().tolist(), y.flatten().tolist(), strict=True))) == 256


def test_input_data_is_determined_by_the_id():
    first, repeated, other = (
        build_case(f"sin/dtype=f32,shape=9,seed={seed}").inputs[0] for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated) and not torch.equal(first, other)


@pytest.mark.filterwarnings("ignore")
def test_random_cases_are_valid_reproducible_and_not_in_the_catalog(ids):
    random_ids = list(islice(generate_random_ids(5), 300))
    assert (
        random_ids
        == list(islice(generate_random_ids(5), 300))
        != list(islice(generate_random_ids(6), 300))
    )
    assert not ids.keys() & random_ids
    assert {FAMILY_BY_OP[get_op_name(case)] for case in random_ids} == FAMILIES.keys()
    assert all(run_eager(case, case.inputs) for case in map(build_case, random_ids))


def test_a_seed_keeps_its_cases_when_a_family_is_added(monkeypatch):
    original_ids = list(islice(generate_random_ids(7), 40))
    assert original_ids[:3] == FIRST_IDS_OF_SEED_7
    monkeypatch.setitem(suites.FAMILIES, "new", replace(FAMILIES["pooling"], name="new"))
    assert [
        case for case in islice(generate_random_ids(7), 60) if case in original_ids
    ] == original_ids


@pytest.mark.parametrize(
    ("op", "case", "error"),
    [
        (OpSpec("flor"), "flor/dtype=f32,shape=2", AttributeError),
        (OpSpec("add"), "add/dtype=f32,shape=2,alfa=2", TypeError),
    ],
)
def test_typo_in_the_op_table_raises_instead_of_dropping_the_case(monkeypatch, op, case, error):
    monkeypatch.setitem(OPS, op.name, op)
    monkeypatch.setitem(FAMILY_BY_OP, op.name, "elementwise")
    with pytest.raises(error):
        is_valid_call(case)
    assert not is_valid_call("angle/dtype=f32,shape=2,form=inplace")


def test_flags_are_parsed_and_invalid_parameters_are_rejected():
    id_template = "avg_pool2d/dtype=f32,shape=1x5x5,kernel=2,ceil_mode={},seed=1"
    modes = [
        build_case(id_template.format(flag)).op.ceil_mode for flag in ("false", "0", "true", "1")
    ]
    assert modes == [False, False, True, True]
    with pytest.raises(ValueError, match=r"flag.*'no'"):
        build_case(id_template.format("no"))
    with pytest.raises(ValueError, match=r"unknown.*: align$"):
        build_case("grid_sample/dtype=f32,shape=1x1x2x2,size=2x2,align=1")


# (exporter, status, selector): every op that the selector matches has a case with that status.
KNOWN_BUGS = [
    ("dynamo", "mismatch", "avg_pool[23]d/divisor_override=2"),
    ("dynamo", "mismatch", "max_pool?d/data=some_nan"),
    ("dynamo", "mismatch", "adaptive_avg_pool[12]d/also"),
    ("dynamo", "invalid-model", "[aml][vap][gx_]*pool?d/ceil_mode=1"),
    ("dynamo", "export-unsupported", "adaptive_max_pool?d"),
    ("torchscript", "invalid-model", "avg_pool2d/shape=3x9x12"),
    ("dynamo", "mismatch", "log[sa][id]*/data=large"),
    ("dynamo", "mismatch", "remainder/data=ties"),
    ("torchscript", "mismatch", "floor_divide/data=negative"),
    ("dynamo", "mismatch", "abs*/dtype=f16"),
    ("dynamo", "invalid-model", "floor/dtype=i64"),
    ("dynamo", "invalid-model", "trunc/dtype=i32"),
    ("dynamo", "runtime-unsupported", "erf/dtype=f64"),
    ("dynamo", "crash", "floor_divide/data=limits"),
    ("dynamo", "export-error", "floor/form=out_input"),
    ("dynamo", "mismatch", "xlog1py/dtype=f32,data=apart"),
    ("dynamo", "mismatch", "multiply/dtype=i32,second=1.5"),
    ("dynamo", "invalid-model", "less/dtype=f16,second_dtype=f32"),
    ("dynamo", "export-error", "cl[ai][mp]*/dtype=f32,second=1e-06,third=1"),
    ("dynamo", "export-unsupported", "floor_divide/dtype=i32,second=1.5"),
    ("dynamo", "mismatch", "lerp/dtype=f16,third=1.2"),
    ("dynamo", "invalid-model", "avg_pool2d/kernel=2+"),
    ("dynamo", "export-error", "remainder/second=width"),
    ("dynamo", "runtime-unsupported", "masked_fill/dtype=bool"),
    ("dynamo", "mismatch", "chain/steps=clamp_-5_-2+relu"),
    ("dynamo", "invalid-model", "chain/steps=clamp_1_none+minimum_w-1"),
    ("dynamo", "mismatch", "chain/steps=mul_1.000005+sub_x+*"),
    ("dynamo", "mismatch", "chain/steps=abs+add_t1e-08+rdiv_x"),
    ("dynamo", "mismatch", "interpolate/mode=bilinear,align_corners=1,antialias=1,size=2"),
    ("dynamo", "export-error", "am??/dtype=f32,shape=2x3x4x5"),
]
# (status, selector): a case fails so under `dynamo`, and passes under `repaired`.
REPAIRED_BUGS = [
    ("mismatch", "cross_entropy/label_smoothing=0.2"),
    ("mismatch", "scaled_dot_product_attention/attn_mask=e5x6"),
    ("mismatch", "scatter_reduce/reduce=mean"),
    ("mismatch", "baddbmm/beta=0,data=some_inf"),
    ("mismatch", "batch_norm/form=training"),
    ("mismatch", "tensor_split/also,size=3"),
    ("invalid-model", "squeeze/form=other_size"),
    ("invalid-model", "conv2d/stride=2+"),
    ("runtime-error", "conv_transpose2d/output_padding=2,dilation=3"),
    ("runtime-error", "scatter/src=t3x4x5"),
    ("invalid-model", "lstm/proj_size=3"),
    ("invalid-model", "istft"),
    ("export-unsupported", "median"),
    ("export-unsupported", "searchsorted"),
    ("export-unsupported", "cdist"),
    ("export-unsupported", "sort/form=stable"),
    ("export-error", "scaled_dot_product_attention/form=rank3"),
    ("export-unsupported", "unsqueeze/form=complex"),
]


@pytest.mark.slow
@pytest.mark.pinned
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_catalog_detects_each_known_bug_in_every_affected_op(ids, root, cli, statuses, exporter):
    # The baseline only selects one case per bug and op. `check` must then reproduce its status.
    (baseline,) = read_baseline(root / "baselines", [Target(exporter)]).values()
    expected = {}
    for bug_exporter, status, selector in KNOWN_BUGS:
        # The crash is an integer division overflow, which traps only on x86.
        if bug_exporter != exporter or (status == "crash" and platform.machine() != "x86_64"):
            continue
        cases = match_selector(selector, ids)
        case_by_op = {
            get_op_name(case): case for case in cases if baseline.statuses[case] == status
        }
        assert case_by_op and case_by_op.keys() == set(map(get_op_name, cases)), selector
        expected |= dict.fromkeys(case_by_op.values(), status)
    cli("check", *expected, f"--exporter={exporter}", "--json=results.json", expect=1)
    assert statuses("results.json") == expected


@pytest.mark.slow
@pytest.mark.pinned
def test_repaired_passes_a_case_of_each_repaired_bug(ids, root, cli, statuses):
    (baseline,) = read_baseline(root / "baselines", [Target("dynamo")]).values()
    expected = {
        next(
            case for case in match_selector(selector, ids) if baseline.statuses[case] == status
        ): status
        for status, selector in REPAIRED_BUGS
    }
    cli("check", *expected, "--json=default.json", expect=1)
    cli("check", *expected, "--exporter=repaired", "--json=repaired.json")
    assert statuses("default.json") == expected
    assert statuses("repaired.json") == dict.fromkeys(expected, "pass")


def test_tensor_arguments_become_inputs_that_follow_the_dynamic_sizes():
    case = build_case("addmm/dtype=f16,shape=4x6,also=5x7,mat1=t4x3,mat2=c3x6,beta=2")
    assert [[tuple(x.shape) for x in inputs] for inputs in case.input_sets] == [
        [(4, 6), (4, 3)],
        [(5, 7), (5, 3)],
    ]
    x, matrix = case.inputs
    assert torch.equal(case.op(x, torch.zeros_like(matrix)), 2 * x)
    _, index, _ = build_case("scatter/dtype=f32,shape=3x4,dim=0,index=u3x3,src=t3x3").inputs
    assert (index.sort(0).values == torch.arange(3)[:, None]).all()


def test_chain_applies_the_steps_in_its_id():
    case = build_case("chain/dtype=f32,shape=1x3x2x2,steps=clamp_-5_none+out+mul_t2+sub_x")
    x = torch.tensor([-7.0, 1])
    assert [output.tolist() for output in case.op(x)] == [[-3, 1], [-5, 1]]
    with pytest.raises(ValueError, match="step 'clamp_1'"):
        build_case("chain/dtype=f32,shape=2,steps=clamp_1+relu")


def test_each_call_form_generates_the_expected_source():
    expected_fragments = {
        "avg_pool2d/dtype=f32,shape=1x4x4,kernel=2+,form=functional": "kernel_size=[2]",
        "avg_pool2d/dtype=f32,shape=1x4x4,kernel=2x,form=functional": "kernel_size=(2,)",
        "remainder/dtype=i64,shape=4,second=width": "remainder(x0, x0.shape[-1])",
        "add/dtype=i32,shape=4,second=true,form=scalar_overload": "aten.add.Scalar(x0, True)",
        "leaky_relu/dtype=f32,shape=4,negative_slope=2,form=layer": "LeakyReLU(negative_slope=2)",
        "sum/dtype=f32,shape=4x4,dim=1,out_dtype=f64": "torch.sum(x0, dtype=torch.float64, dim=1)",
    }
    assert {
        case
        for case, fragment in expected_fragments.items()
        if fragment not in build_case_spec(case).source
    } == set()


EAGER_DIGEST_SCRIPT = """
import hashlib, warnings
from opparity.models.catalog.builder import build_case
from opparity.models.catalog.suites import get_suite_ids
from opparity.models.eager_runner import run_eager, to_arrays
from opparity.models.families import FAMILIES
warnings.simplefilter("ignore")
for case in map(build_case, (case_id for family in FAMILIES for case_id in get_suite_ids(family))):
    arrays = [x for inputs in case.input_sets for x in to_arrays(run_eager(case, inputs))]
    print(case.name, hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest())
"""


@pytest.mark.slow
def test_eager_outputs_are_bit_identical_with_an_older_instruction_set(python):
    sse4_environment = {"ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_ENABLE_INSTRUCTIONS": "SSE4_2"}
    native_output, sse4_output = (
        python("-c", EAGER_DIGEST_SCRIPT, **EAGER_ENVIRONMENT, **environment)
        for environment in ({}, sse4_environment)
    )
    hashed_ids = {line.partition(" ")[0] for line in native_output.splitlines()}
    assert all(get_suite_ids(family).keys() <= hashed_ids for family in FAMILIES)
    assert set(native_output.splitlines()) ^ set(sse4_output.splitlines()) == set()


@pytest.mark.slow
def test_validity_file_matches_eager_torch():
    assert validity.read_recorded_text() == suites.generate_validity_text(), "run `make catalog`"


def test_candidates_missing_from_the_validity_file_are_run():
    candidates = [f"bitwise_not/dtype={dtype},shape=3" for dtype in ("i64", "f32")]
    assert validity.get_validity("bitwise_not", candidates) == [True, False]


def test_validity_is_recomputed_below_an_ops_minimum_torch_version(monkeypatch):
    monkeypatch.setattr(validity, "_compute_bitmask", lambda candidates: 0)
    for version, is_recomputed in (
        ("2.13.0+cpu", True),
        ("2.16.0", False),
        ("2.100.0.dev1", False),
    ):
        distributions = [SimpleNamespace(version=version)]
        monkeypatch.setattr(
            validity.metadata, "distributions", lambda name, result=distributions: result
        )
        assert (
            any(validity.get_validity("hardtanh", list(suites._group_candidates("hardtanh"))))
            != is_recomputed
        )
        assert any(validity.get_validity("floor", list(suites._group_candidates("floor"))))


@pytest.mark.pinned
def test_listing_the_catalog_does_not_import_torch(python):
    code = "from opparity.models.catalog.suites import *; import sys; get_suite_ids('all')"
    assert python("-c", f"{code}; print('torch' in sys.modules)") == "False\n"
