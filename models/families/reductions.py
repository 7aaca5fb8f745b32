"""The `reductions` family: reductions, cumulative ops, selection and normalization.

The cases avoid behavior that eager torch leaves unspecified: the order of ties, integer overflow,
and sums in which large terms cancel, whose result depends on the summation order.
"""

from math import inf
from typing import Any

from opparity.models.families.table import Call, DataSets, build_family
from opparity.models.ids import Params

_NON_FINITE = ("some_nan", "some_inf")
SUM_DATA = DataSets(("normal", *_NON_FINITE, "faint", "200to900"), ("normal", "past24", "past53"))
NORM_DATA = DataSets(("normal", *_NON_FINITE, "faint", "200to900", "1000to1001", "ones"))
PRODUCT_DATA = DataSets(("0.5to1.5", "repeats", *_NON_FINITE), ("repeats",))
MIN_MAX_DATA = DataSets(
    ("normal", *_NON_FINITE, "mostly_minus_inf", "repeats", "-9to-1"),
    ("normal", "repeats", "past53", "limits"),
)
LOGICAL_DATA = DataSets(("repeats", "ones", "some_nan", "faint"), ("repeats", "ones"))
DISTINCT_DATA = DataSets(("distinct",), ("distinct",))

SCALAR_INPUT: dict[str, Any] = {"shape": ()}
EMPTY_INPUT: dict[str, Any] = {"shape": (0, 3, 4)}
SIZE_ONE_DIM_INPUT: dict[str, Any] = {"shape": (2, 3, 1)}
DIM_OPTIONS: list[Params] = [
    {"dim": -1},
    {"dim": 0},
    {"dim": 1},
    SCALAR_INPUT | {"dim": 0},
    EMPTY_INPUT | {"dim": 1},
]
KEEPDIM_OPTIONS: list[Params] = [
    *DIM_OPTIONS,
    {"dim": -2, "keepdim": 1},
    SIZE_ONE_DIM_INPUT | {"dim": 2},
    EMPTY_INPUT | {"dim": 0},
]
OPTIONAL_DIM_OPTIONS: list[Params] = [
    KEEPDIM_OPTIONS[0],
    {},
    *KEEPDIM_OPTIONS[1:],
    SCALAR_INPUT,
    EMPTY_INPUT,
]
MULTI_DIM_OPTIONS: list[Params] = [
    *OPTIONAL_DIM_OPTIONS,
    *({"dim": dims} for dims in ((0, -1), [2], (), None)),
    {"dim": [1, 3], "keepdim": 1},
    {"dim": None, "keepdim": 1},
    SCALAR_INPUT | {"dim": -1, "keepdim": 1},
]
NON_NONE_DIM_OPTIONS = [
    options for options in MULTI_DIM_OPTIONS if options.get("dim", 0) is not None
]
OUT_DTYPE_OPTIONS: list[Params] = [
    {"dim": 1, "out_dtype": dtype} for dtype in ("f64", "f16", "i64")
]
ALL_AXES_DTYPE_OPTIONS: list[Params] = [{"out_dtype": dtype} for dtype in ("f64", "f32")]
VARIANCE_OPTIONS: list[Params] = [
    *MULTI_DIM_OPTIONS,
    *({"dim": -1, "correction": correction} for correction in (0, 2, 0.5, 7)),
    {"unbiased": 0},
    {"dim": (1, 2), "unbiased": 1, "keepdim": 1},
]
_NORM_ORDERS = (1, inf, -inf, 0, 3, 0.5, -1, 2.0)
VECTOR_NORM_OPTIONS: list[Params] = [
    *MULTI_DIM_OPTIONS,
    *({"dim": -1, "ord": order} for order in _NORM_ORDERS),
    {"ord": inf},
]
NORM_OPTIONS: list[Params] = [
    *OPTIONAL_DIM_OPTIONS,
    *({"dim": -1, "p": order} for order in (*_NORM_ORDERS, "fro")),
    {"p": 1},
]
NORMALIZE_OPTIONS: list[Params] = [
    {},
    {"dim": -1},
    {"p": 1},
    {"p": inf},
    {"eps": 0.5},
    {"dim": (2, 3)},
    SCALAR_INPUT | {"dim": 0, "p": 1.2},
]
TOPK_OPTIONS: list[Params] = [
    *({"k": k} for k in (2, 1, 5, 0, "half_width")),
    {"k": 2, "dim": 1},
    {"k": 2, "dim": -2, "largest": 0},
    SCALAR_INPUT | {"k": 1},
]
KTHVALUE_OPTIONS: list[Params] = [
    {"k": 2},
    {"k": 1, "dim": 0, "keepdim": 1},
    SCALAR_INPUT | {"k": 1},
]
SORT_OPTIONS: list[Params] = [
    {},
    {"dim": 1},
    {"descending": 1},
    {"stable": 1},
    SCALAR_INPUT,
    EMPTY_INPUT,
    EMPTY_INPUT | {"dim": 0},
]
EPS_OPTIONS: list[Params] = [{}, {"eps": 1e-12}, {"eps": 0.5}, {"eps": 1}]
EPS_RANK_OPTIONS: list[Params] = [
    *EPS_OPTIONS,
    *({"shape": shape} for shape in ((4, 3), (2, 3, 5), (2, 3, 2, 3, 4))),
]
NORM_LAYER_OPTIONS: list[Params] = [
    {},
    *({"track_running_stats": flag, "affine": 1 - flag} for flag in (1, 0)),
]
GROUP_NORM_OPTIONS: list[Params] = [{"num_groups": count} for count in (2, 1, 6)]
LRN_OPTIONS: list[Params] = [{"size": 3}, {"size": 2}, {"size": 5, "alpha": 0.5, "beta": 2, "k": 3}]


def _make_calls(names: str, options: list[Params], data: DataSets) -> list[Call]:
    """Return a `torch.<name>(x, ...)` entry for each of the space-separated `names`."""
    return [
        Call(name, f"torch.{name}(x, ...)", options, data, dynamic_count=1)
        for name in names.split()
    ]


def _make_index_calls(names: str, options: list[Params]) -> list[Call]:
    """Return entries that check indices on data without ties, and values on `MIN_MAX_DATA`."""
    calls = _make_calls(names, options, DISTINCT_DATA)
    return calls + [
        Call(call.op, f"{call.source}[0]", options[:3], MIN_MAX_DATA, "values", dynamic_count=0)
        for call in calls
    ]


_CALLS = [
    *_make_calls("sum nansum mean nanmean", [*MULTI_DIM_OPTIONS, *OUT_DTYPE_OPTIONS], SUM_DATA),
    Call(
        "mean",
        "torch.mean(x, ...)",
        [{"dim": 1, "out_dtype": "f32"}],
        SUM_DATA,
        "converted",
        dynamic_count=0,
    ),
    *(
        Call(name, f"torch.{name}(x, ...)", ALL_AXES_DTYPE_OPTIONS, form="all_axes", is_drawn=False)
        for name in ("sum", "nansum", "mean", "nanmean")
    ),
    *_make_calls("prod", [*OPTIONAL_DIM_OPTIONS, *OUT_DTYPE_OPTIONS], PRODUCT_DATA),
    *_make_calls("amax amin", NON_NONE_DIM_OPTIONS, MIN_MAX_DATA),
    *_make_calls("aminmax argmax argmin", [*OPTIONAL_DIM_OPTIONS, {"keepdim": 1}], MIN_MAX_DATA),
    Call("reduce_max", "torch.max(x, ...)", OPTIONAL_DIM_OPTIONS, MIN_MAX_DATA),
    Call("reduce_min", "torch.min(x, ...)", OPTIONAL_DIM_OPTIONS, MIN_MAX_DATA),
    *_make_calls("all any", NON_NONE_DIM_OPTIONS, LOGICAL_DATA),
    *_make_calls("count_nonzero", [*DIM_OPTIONS, {}, {"dim": (0, 2)}], LOGICAL_DATA),
    *_make_calls("var std", VARIANCE_OPTIONS, NORM_DATA),
    # With an infinite input, the mean is infinite or NaN depending on the summation order.
    *_make_calls(
        "var_mean std_mean",
        VARIANCE_OPTIONS,
        DataSets([name for name in NORM_DATA.floats if name != "some_inf"]),
    ),
    Call("vector_norm", "torch.linalg.vector_norm(x, ...)", VECTOR_NORM_OPTIONS, NORM_DATA),
    *_make_calls("norm", NORM_OPTIONS, NORM_DATA),
    Call("norm", "torch.norm(x, 'nuc', (2, 3))", form="nuclear", dynamic_count=0),
    Call(
        "normalize",
        "F.normalize(x, ...)",
        NORMALIZE_OPTIONS,
        DataSets((*NORM_DATA.floats, "repeats")),
    ),
    *_make_calls("cumsum", [*DIM_OPTIONS, *OUT_DTYPE_OPTIONS], SUM_DATA),
    *_make_calls("cumprod", [*DIM_OPTIONS, *OUT_DTYPE_OPTIONS], PRODUCT_DATA),
    *_make_calls(
        "logcumsumexp", DIM_OPTIONS, DataSets((*SUM_DATA.floats, "mostly_minus_inf", "-100to100"))
    ),
    *_make_index_calls("cummax cummin", DIM_OPTIONS),
    *_make_index_calls("topk", TOPK_OPTIONS),
    *_make_index_calls("kthvalue", KTHVALUE_OPTIONS),
    *_make_index_calls("sort", SORT_OPTIONS),
    Call(
        "sort",
        "torch.sort(x, stable=True, ...)",
        [{"dim": -1}, {"descending": 1}, {"dim": 1}, SCALAR_INPUT, EMPTY_INPUT],
        MIN_MAX_DATA,
        "stable",
        is_drawn=False,
    ),
    *_make_index_calls("median", KEEPDIM_OPTIONS),
    Call(
        "median",
        "torch.median(x)",
        [{}, SCALAR_INPUT, {"shape": (5,)}, EMPTY_INPUT],
        MIN_MAX_DATA,
        "all_axes",
        is_drawn=False,
    ),
    Call(
        "batch_norm",
        "F.batch_norm(x, -ramp(3), ramp(3), ramp(3), ramp(3), ...)",
        EPS_RANK_OPTIONS,
        NORM_DATA,
    ),
    Call("batch_norm", "nn.BatchNorm2d(3, ...)", NORM_LAYER_OPTIONS, NORM_DATA, "layer"),
    Call(
        "batch_norm",
        "F.batch_norm(x, -ramp(3), ramp(3), ramp(3), ramp(3), True, ...)",
        [{}, {"momentum": 0.5}, *EPS_RANK_OPTIONS[2:]],
        form="training",
        is_drawn=False,
    ),
    Call(
        "instance_norm",
        "F.instance_norm(x, None, None, ramp(3), -ramp(3), ...)",
        EPS_RANK_OPTIONS,
        NORM_DATA,
    ),
    Call("instance_norm", "nn.InstanceNorm2d(3, ...)", NORM_LAYER_OPTIONS, NORM_DATA, "layer"),
    Call(
        "layer_norm",
        "F.layer_norm(x, [5], ramp(5), -ramp(5), ...)",
        EPS_OPTIONS,
        NORM_DATA,
        static_axes=(-1,),
    ),
    Call(
        "layer_norm", "F.layer_norm(x, x.shape[1:], ...)", [{}, EMPTY_INPUT], NORM_DATA, "all_axes"
    ),
    Call(
        "layer_norm",
        "nn.LayerNorm(5, ...)",
        [{}, {"bias": 0}],
        NORM_DATA,
        "layer",
        static_axes=(-1,),
    ),
    Call("rms_norm", "F.rms_norm(x, [5], ramp(5), ...)", EPS_OPTIONS, NORM_DATA, static_axes=(-1,)),
    Call("rms_norm", "nn.RMSNorm([4, 5], ...)", [{}], NORM_DATA, "layer", static_axes=(-1, -2)),
    Call(
        "group_norm",
        "F.group_norm(x, weight=ramp(6), ...)",
        GROUP_NORM_OPTIONS,
        NORM_DATA,
        shape=(2, 6, 4, 5),
    ),
    Call(
        "group_norm",
        "nn.GroupNorm(3, 3, ...)",
        [*EPS_RANK_OPTIONS, {"affine": 0}, EMPTY_INPUT],
        NORM_DATA,
        "layer",
    ),
    Call(
        "local_response_norm",
        "F.local_response_norm(x, ...)",
        LRN_OPTIONS,
        NORM_DATA,
        shape=(2, 6, 4, 5),
    ),
]

FAMILY = build_family("reductions", _CALLS, position=6)
