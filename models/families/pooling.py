"""The `pooling` family: the 20 pooling layers of torch.nn, with arguments alone and in pairs."""

from collections.abc import Iterator
from itertools import combinations
from random import Random
from typing import Any

from opparity.models.case_spec import (
    DTYPES,
    FLOAT_DTYPES,
    CaseSpec,
    Operand,
    Shape,
    format_call,
    get_shapes,
    make_larger_shapes,
    parse_flag,
)
from opparity.models.families.family import Family
from opparity.models.ids import Params, unwrap_singletons

# Maps each kind of pool to its layer's name prefix and its supported spatial ranks.
_LAYERS = {
    "avg_pool": ("AvgPool", (1, 2, 3)),
    "max_pool": ("MaxPool", (1, 2, 3)),
    "lp_pool": ("LPPool", (1, 2, 3)),
    "adaptive_avg_pool": ("AdaptiveAvgPool", (1, 2, 3)),
    "adaptive_max_pool": ("AdaptiveMaxPool", (1, 2, 3)),
    "max_unpool": ("MaxUnpool", (1, 2, 3)),
    "fractional_max_pool": ("FractionalMaxPool", (2, 3)),
}
OPS = {f"{kind}{rank}d": (kind, rank) for kind, (_, ranks) in _LAYERS.items() for rank in ranks}

_FLAG_KEYS = ("ceil_mode", "count_include_pad", "return_indices")
_ERROR_PATTERNS = {
    "too_small": "Given input size:|too small|smaller than kernel|Invalid computed output size",
    "padding": "should be at most half",
    "kernel": "kernel.size (should|must) be greater than zero|stride should not be zero",
    "divisor": "divisor must be not zero",
    "negative": "greater than or equal to 0|negative dimension|overflow",
    "too_large": "too large relative to input",
    "unpool_size": "invalid output_size",
}
_SPATIAL_SIZES = (9, 12, 10)


def build_spec(op: str, params: Params) -> CaseSpec:
    """Return a spec that constructs the layer with `params` as its arguments.

    The spec calls the function instead for `form=functional`, and for arguments that are passed at
    call time: the random samples of a fractional pool, and the `output_size` of an unpool.
    """
    kind, rank = OPS[op]
    shapes = get_shapes(params)
    if params.get("form", "functional") != "functional":
        raise ValueError(f"form must be 'functional' or omitted, got {params['form']!r}")
    args = {
        "kernel_size" if key == "kernel" else key: parse_flag(value) if key in _FLAG_KEYS else value
        for key, value in params.items()
        if key not in ("dtype", "shape", "also", "data", "raises", "form")
    }
    dtype, layer, prepare_source = params["dtype"], f"torch.nn.{_LAYERS[kind][0]}{rank}d", None
    input_sets = [[Operand(shape, dtype, params.get("data", "normal"))] for shape in shapes]
    if kind == "fractional_max_pool":
        # Pass `_random_samples`, which the op would otherwise draw at random.
        for input_set, shape in zip(input_sets, shapes, strict=True):
            # An unbatched input has a batch size of 1.
            batch_size, channel_count = (1, *shape[:-rank])[-2:]
            input_set.append(Operand((batch_size, channel_count, rank), dtype, "0to0.99"))
        source = "lambda x0, x1: " + format_call(
            _get_function_name(op), ["x0", "_random_samples=x1"], args
        )
    elif kind == "max_unpool":
        size = args.pop("output_size", None)
        prepare_source = format_call(
            f"torch.nn.MaxPool{rank}d", (), args | {"return_indices": True}
        )
        source = format_call(layer, (), args)
        if size is not None:
            args["output_size"] = size if isinstance(size, tuple) else (size,)
            source = "lambda x0, x1: " + format_call(_get_function_name(op), ["x0", "x1"], args)
    elif params.get("form") == "functional":
        source = "lambda x0: " + format_call(_get_function_name(op), ["x0"], args)
    else:
        source = format_call(layer, (), args)
    raises = _ERROR_PATTERNS[params["raises"]] if "raises" in params else None
    return CaseSpec(
        source,
        tuple(map(tuple, input_sets)),
        raises,
        prepare_source,
        may_be_invalid="form" in params,
    )


def _get_function_name(op: str) -> str:
    return f"torch.nn.functional.{op}"


def _get_arguments(kind: str, rank: int) -> tuple[Params, list[Params]]:
    """Return the base arguments for the pool `kind`, and the overrides to apply to them."""

    def select_axes(*values: Any) -> Any:
        return values[0] if rank == 1 else values[:rank]

    kernel: list[Params] = [{"kernel": select_axes(2, 3, 4)}]
    window = [*kernel, {"stride": 2}, {"stride": select_axes(1, 2, 4)}]
    padding = [{"padding": 1}, *([{"padding": select_axes(1, 0, 1)}] if rank > 1 else [])]
    ceil_mode, indices = [{"ceil_mode": 1}], [{"return_indices": 1}]
    sizes: list[Params] = [
        {"output_size": size}
        for size in (1, select_axes(4, 5, 3), select_axes(11, 13, 12), _SPATIAL_SIZES[0])
    ]
    if rank > 1:
        sizes += [
            {"output_size": select_axes(None, 4, 5)},
            {"output_size": select_axes(4, None, 3)},
        ]
    match kind:
        case "avg_pool":
            divisor = [{"divisor_override": 2}] if rank > 1 else []
            return {"kernel": 3}, [
                *window,
                *padding,
                *ceil_mode,
                {"count_include_pad": 0},
                *divisor,
            ]
        case "max_pool":
            return {"kernel": 3}, [*window, *padding, {"dilation": 2}, *ceil_mode, *indices]
        case "lp_pool":
            norms = [{"norm_type": norm} for norm in (1, 3, 1.5, float("inf"))]
            return {"norm_type": 2, "kernel": 3}, [*norms, *window, *ceil_mode]
        case "adaptive_avg_pool":
            return {"output_size": select_axes(3, 4, 5)}, sizes
        case "adaptive_max_pool":
            return {"output_size": select_axes(3, 4, 5)}, [*sizes, *indices]
        case "max_unpool":
            return {"kernel": 3}, [*window, *padding, {"output_size": select_axes(*_SPATIAL_SIZES)}]
    # fractional_max_pool2d raises on a scalar output_ratio.
    ratio = {"output_size": None, "output_ratio": 0.5 if rank == 3 else (0.5, 0.5)}
    return {"kernel": 3, "output_size": 4}, [
        *kernel,
        {"output_size": select_axes(3, 6, 5)},
        ratio,
        *indices,
    ]


def _apply_overrides(base_args: Params, *overrides: Params) -> Params:
    """Merge `overrides` into a copy of `base_args`. A value of None removes its key."""
    merged = dict(base_args)
    for override in overrides:
        merged |= override
    return {key: value for key, value in merged.items() if value is not None}


def list_candidates(op: str) -> Iterator[Params]:
    """Yield arguments alone and in pairs, edge-case inputs, invalid calls and other call forms."""
    yield from map(unwrap_singletons, _list_main_cases(*OPS[op]))
    yield from _list_call_forms(*OPS[op])


def _list_call_forms(kind: str, rank: int) -> Iterator[Params]:
    """Yield small-magnitude cases, and functional calls with list, tuple and derived sizes."""
    base_args, overrides = _get_arguments(kind, rank)
    shape = (2, 3, *_SPATIAL_SIZES[:rank])
    params = {"dtype": "f32", "shape": shape}
    for dtype in ("f32", "f16"):
        yield {**params, "dtype": dtype, **base_args, "data": "faint"}
    if kind in ("max_unpool", "fractional_max_pool"):
        return
    keys = {key for override in overrides for key in override}
    sizes = {"kernel": 2, "stride": 2, "padding": 1, "dilation": 2, "output_size": 3}
    for key, size in sizes.items():
        for value in ([size], (size,), [size] * rank, (size,) * rank) if key in keys else ():
            yield {**params, **base_args, key: value, "form": "functional"}
    yield {**params, **base_args, "form": "functional"}
    if "stride" in keys:
        yield {**params, **base_args, "stride": [], "form": "functional"}
    key = "kernel" if "kernel" in keys else "output_size"
    for size_keyword in ("sides", "half_sides", "half_width") if rank == 2 else ("half_sides",):
        yield {
            **params,
            "also": make_larger_shapes(shape),
            **base_args,
            key: size_keyword,
            "form": "functional",
        }


def _list_main_cases(kind: str, rank: int) -> Iterator[Params]:
    base_args, overrides = _get_arguments(kind, rank)
    shape = (2, 3, *_SPATIAL_SIZES[:rank])
    single_args = [base_args, *(_apply_overrides(base_args, override) for override in overrides)]
    pair_args = [
        _apply_overrides(base_args, first, second)
        for first, second in combinations(overrides, 2)
        if not first.keys() & second.keys()
    ]
    for dtype in DTYPES:
        yield {"dtype": dtype, "shape": shape, **base_args}
    for args in (*single_args, *pair_args):
        yield {"dtype": "f32", "shape": shape, **args}
    # Input sizes that are and are not multiples of output_size, and at which a ceil_mode window
    # extends past the input.
    extra_shapes = [(3, 3, *(12, 16, 15)[:rank]), (1, 3, *(13, 11, 14)[:rank])]
    for args in single_args:
        for dtype in ("f32", "f16"):
            yield {"dtype": dtype, "shape": shape, **args}
            for data in ("repeats", "some_nan", "some_inf", "mostly_minus_inf", "-9to-1"):
                yield {"dtype": dtype, "shape": shape, **args, "data": data}
        yield {"dtype": "f32", "shape": shape[1:], **args}
        yield {"dtype": "f32", "shape": shape, "also": extra_shapes, **args}
        if "return_indices" in args:
            for dtype in DTYPES:
                yield {"dtype": dtype, "shape": shape, **args}
    yield {"dtype": "f16", "shape": shape, "also": extra_shapes, **base_args}
    for edge_shape in ((0, *shape[1:]), (1, 1, *shape[2:])):
        yield {"dtype": "f32", "shape": edge_shape, **base_args}
    if "ceil_mode" in {key for override in overrides for key in override}:
        yield from _list_ceil_mode_cases(kind, rank, base_args)
    for error, override in _list_error_cases(kind, rank):
        yield {"dtype": "f32", "shape": shape, **base_args, **override, "raises": error}


def _list_ceil_mode_cases(kind: str, rank: int, base_args: Params) -> Iterator[Params]:
    """Yield sizes at which ceil_mode does and does not drop a window that starts past the input."""
    padded = {"kernel": 3, "stride": 3, "padding": 1, "ceil_mode": 1}
    windows: list[Params] = [{"kernel": 1, "stride": 3, "ceil_mode": 1}]
    if kind != "lp_pool":
        extra_args = {"count_include_pad": 0} if kind == "avg_pool" else {"return_indices": 1}
        windows += [padded, padded | extra_args, padded | {"stride": 2}]
    for window in windows:
        args = _apply_overrides(base_args, window)
        for sizes in ((5, 5, 5), (4, 4, 4), (6, 5, 7)):
            yield {"dtype": "f32", "shape": (1, 2, *sizes[:rank]), **args}
        yield {"dtype": "f16", "shape": (1, 2, *(5,) * rank), **args}
        extra_shapes = [(1, 2, *(size,) * rank) for size in (5, 6, 8)]
        yield {"dtype": "f32", "shape": (1, 2, *(7,) * rank), "also": extra_shapes, **args}


def _list_error_cases(kind: str, rank: int) -> Iterator[tuple[str, Params]]:
    """Yield the `_ERROR_PATTERNS` key and the arguments of each invalid call."""
    if kind in ("avg_pool", "max_pool", "lp_pool"):
        yield "too_small", {"kernel": 20}
        yield "kernel", {"kernel": 0}
    if kind in ("avg_pool", "max_pool"):
        yield "padding", {"padding": 2}
    if kind == "avg_pool" and rank > 1:
        yield "divisor", {"divisor_override": 0}
    if kind.startswith("adaptive"):
        yield "negative", {"output_size": -1}
    if kind == "fractional_max_pool":
        yield "too_large", {"output_size": 20}
    if kind == "max_unpool":
        yield "unpool_size", {"output_size": (30,) * rank}


def draw_params(op: str, rng: Random) -> Params:
    """Draw random sizes and arguments. Each optional argument is set about half of the time."""
    kind, rank = OPS[op]

    def draw_size(low: int, high: int) -> int | Shape:
        if rank == 1 or rng.random() < 0.4:
            return rng.randint(low, high)
        return tuple(rng.randint(low, high) for _ in range(rank))

    def draw_spatial_shape() -> Shape:
        return tuple(rng.randint(4, 14) for _ in range(rank))

    base_args, overrides = _get_arguments(kind, rank)
    values = {
        "norm_type": rng.choice([1, 2, 3]),
        "kernel": draw_size(1, 4),
        "stride": draw_size(1, 4),
        "padding": draw_size(1, 2) if rng.random() < 0.3 else 1,
        "dilation": draw_size(2, 3),
        "ceil_mode": 1,
        "count_include_pad": 0,
        "divisor_override": rng.randint(1, 7),
        "output_size": None if kind == "max_unpool" else draw_size(1, 9),
        "return_indices": 1,
    }
    optional_keys = {key for override in overrides for key in override}
    args = {
        key: value
        for key, value in values.items()
        if value is not None
        and (key in base_args or (key in optional_keys and rng.random() < 0.45))
    }
    dtype = rng.choice(["f32", "f32", "f32", "f16", "f16", *DTYPES])
    batch_size, channel_count = rng.randint(1, 3), rng.randint(1, 3)
    leading_shape = (channel_count,) if rng.random() < 0.2 else (batch_size, channel_count)
    dynamic_params = (
        {"also": [(*leading_shape, *draw_spatial_shape())]} if rng.random() < 0.15 else {}
    )
    non_finite_data = ["some_nan", "some_inf", "mostly_minus_inf"] if dtype in FLOAT_DTYPES else []
    data = rng.choice([None, None, "repeats", *non_finite_data])
    params = {"dtype": dtype, "shape": (*leading_shape, *draw_spatial_shape())}
    return unwrap_singletons(_apply_overrides(params, dynamic_params, args, {"data": data}))


FAMILY = Family("pooling", OPS, build_spec, list_candidates, draw_params, position=1)
