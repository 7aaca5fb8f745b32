"""The `sampling` family: grid sampling with every `mode`, `padding_mode` and `align_corners`."""

from collections.abc import Iterator
from itertools import product
from random import Random

from opparity.models.case_spec import (
    FLOAT_DTYPES,
    CaseSpec,
    Operand,
    Shape,
    format_call,
    get_shapes,
    parse_flag,
    parse_shape,
)
from opparity.models.families.family import Family
from opparity.models.ids import Params

OPS = {"grid_sample": (2, 3), "grid_sampler_2d": (2,), "grid_sampler_3d": (3,)}
"""The spatial ranks that each op supports."""

# In the order of torch's integer codes.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")
_GRID_DATA_SETS = ("inside", "border", "outside", "halfway", "nans", "infinities")
_VALID_KEYS = {"dtype", "shape", "also", "size", "data", "mode", "padding_mode", "align_corners"}


def build_spec(op: str, params: Params) -> CaseSpec:
    """Return the spec of a grid-sampling case.

    `params["size"]` is the output's spatial size. `params["data"]` is the grid's data set if it is
    in `_GRID_DATA_SETS`, and the input's data set otherwise.
    """
    if unknown_keys := params.keys() - _VALID_KEYS:
        raise ValueError(f"unknown parameters for {op}: {', '.join(sorted(unknown_keys))}")
    dtype, data = params["dtype"], params.get("data", "inside")
    mode = params.get("mode", _MODES[0])
    padding_mode = params.get("padding_mode", _PADDING_MODES[0])
    align_corners = parse_flag(params.get("align_corners", 0))
    image_data, grid_data = ("normal", data) if data in _GRID_DATA_SETS else (data, "inside")
    input_sets = []
    for index, shape in enumerate(get_shapes(params)):
        size = [length + index for length in parse_shape(params["size"])]
        grid_shape = (shape[0], *size, len(size))
        grid = Operand(
            grid_shape, dtype, grid_data, image_shape=shape[2:], align_corners=align_corners
        )
        input_sets.append((Operand(shape, dtype, image_data), grid))
    if op == "grid_sample":
        kwargs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        body = format_call("torch.nn.functional.grid_sample", ["x0", "x1"], kwargs)
    else:
        codes = (_MODES.index(mode), _PADDING_MODES.index(padding_mode), align_corners)
        body = format_call(f"torch.{op}", ["x0", "x1", *map(str, codes)])
    return CaseSpec(f"lambda x0, x1: {body}", tuple(input_sets))


def get_non_default_arguments(mode: str, padding_mode: str, align_corners: int) -> Params:
    """Return the arguments that differ from torch's defaults, keyed by parameter name."""
    arguments = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    return {
        key: value
        for key, value in arguments.items()
        if value not in (_MODES[0], _PADDING_MODES[0], 0)
    }


def _get_image_shape(rank: int, align_corners: int) -> Shape:
    """Return a spatial shape for which midpoints between pixels are exact in every dtype."""
    return tuple(size + align_corners for size in (4, 8, 2)[:rank])


def list_candidates(op: str) -> Iterator[Params]:
    """Yield every combination of arguments, in every float dtype and with every grid data set."""
    for rank, mode, padding_mode, align_corners in product(OPS[op], _MODES, _PADDING_MODES, (0, 1)):
        shape = (2, 3, *_get_image_shape(rank, align_corners))
        args = get_non_default_arguments(mode, padding_mode, align_corners)
        size = {"size": (5, 6, 3)[:rank]}
        for dtype in FLOAT_DTYPES:
            params = {"dtype": dtype, "shape": shape, **size, **args}
            yield params
            for data in _GRID_DATA_SETS[1:]:
                yield params | {"data": data}
        extra_shapes = [(3, 2, *(7, 6, 5)[:rank]), (1, 4, *(3, 11, 4)[:rank])]
        yield {
            "dtype": "f32",
            "shape": shape,
            "also": extra_shapes,
            **size,
            **args,
            "data": "outside",
        }
        yield {"dtype": "f32", "shape": (1, 2, *(1, 5, 1)[:rank]), **size, **args}
        if not args:
            yield {"dtype": "f32", "shape": (0, *shape[1:]), **size}
            yield {"dtype": "f32", "shape": shape, **size, "data": "faint"}


def draw_params(op: str, rng: Random) -> Params:
    """Draw random sizes, arguments and a grid data set."""
    rank, align_corners = rng.choice(OPS[op]), rng.randint(0, 1)
    data = rng.choice(_GRID_DATA_SETS[:4])
    sizes = (
        _get_image_shape(rank, align_corners)
        if data == "halfway"
        else [rng.randint(2, 9) for _ in range(rank)]
    )
    return {
        "dtype": rng.choice(["f32", "f32", "f16", *FLOAT_DTYPES]),
        "shape": (rng.randint(1, 3), rng.randint(1, 3), *sizes),
        "size": tuple(rng.randint(1, 6) for _ in range(rank)),
        **get_non_default_arguments(rng.choice(_MODES), rng.choice(_PADDING_MODES), align_corners),
        **({} if data == "inside" else {"data": data}),
    }


FAMILY = Family("sampling", OPS, build_spec, list_candidates, draw_params, position=2)
