"""The `resizing` family: ops that resize, pad or rearrange an image."""

from collections.abc import Iterator
from math import inf

from opparity.models.families.table import Call, DataSets, build_family
from opparity.models.ids import Params

INTERP_DATA = DataSets(("normal", "some_nan", "some_inf", "faint", "ramp"), ("normal", "limits"))
COPY_DATA = DataSets(("normal", "some_nan", "some_inf"), ("normal", "past53"))

_SHAPE_BY_RANK = {1: (2, 3, 7), 2: (2, 3, 5, 7), 3: (1, 2, 4, 5, 6)}


def _list_size_options(rank: int) -> list[Params]:
    """Return options that upsample and downsample, by integer and non-integer factors."""
    per_axis_size = {"size": (3, 9, 4)[:rank]} if rank > 1 else {"size": [4]}
    return [
        per_axis_size,
        *({"scale_factor": factor} for factor in (1.7, 2, 0.6)),
        {"size": "more_sides"},
        {"scale_factor": 1.7, "recompute_scale_factor": 1},
        *({"size": size} for size in (1, 2, 12)),
        {"scale_factor": (0.5, 2.5, 1.0)[:rank]},
        {"scale_factor": 1.1},
    ]


def _make_interpolate_calls(mode: str, ranks: tuple[int, ...], **flags: int) -> Iterator[Call]:
    """Yield one `F.interpolate` entry for each spatial rank in `ranks`."""
    for rank in ranks:
        options = [{"mode": mode, **flags, **size} for size in _list_size_options(rank)]
        selected_options = options if rank == 2 else options[:4] + options[6:7]
        yield Call(
            "interpolate",
            "F.interpolate(x, ...)",
            selected_options,
            INTERP_DATA,
            shape=_SHAPE_BY_RANK[rank],
            dynamic_count=2 if rank == 2 else 1,
        )


def _list_pad_options(mode: str) -> list[Params]:
    options: list[Params] = [
        {"pad": (1, 2, 3, 0)},
        {"pad": (-1, 2, 1, -2)},
        {"pad": (2, 1), "shape": _SHAPE_BY_RANK[1]},
        {"pad": (1, 0, 2, 1, 0, 3), "shape": _SHAPE_BY_RANK[3]},
        {"pad": [0, 0, 0, 0]},
        {"pad": (4, 4, 3, 3)},
        {"pad": (1, 2, 0, 1), "shape": (3, 4, 5)},
        {"pad": (2, 0), "shape": (3, 5)},
        {"pad": (1, 1, 1, 1), "shape": (0, 3, 4, 5)},
    ]
    return [{**option, "mode": mode} for option in options]


CONSTANT_PAD_OPTIONS: list[Params] = [
    *_list_pad_options("constant"),
    *({"pad": (1, 2), "value": value} for value in (2, -2.5, True, -inf, "width")),
    {"pad": (1, 0, 0, 1, 2, 0, 1, 1)},
    {"pad": (-5, 1)},
]
CONSTANT_LAYER_OPTIONS: list[Params] = [{"padding": 1, "value": value} for value in (2.5, 3, True)]
REFLECT_LAYER_OPTIONS: list[Params] = [{"padding": 2}, {"padding": (1, 0, 2, 1)}]
HALF_SIZE_OPTIONS: list[Params] = [
    {"mode": mode, "size": "half_sides"} for mode in ("bilinear", "area")
]
UPSAMPLE_OPTIONS: list[Params] = [
    {"scale_factor": 2, "mode": mode} for mode in ("nearest", "bilinear")
]
GRID_2D_OPTIONS: list[Params] = [
    {"size": size, "align_corners": align_corners}
    for size in ((2, 3, 4, 5), [2, 1, 1, 4])
    for align_corners in (0, 1)
]
GRID_3D_OPTIONS: list[Params] = [
    {"size": (2, 1, 3, 4, 5), "align_corners": align_corners} for align_corners in (0, 1)
]
UNFOLD_OPTIONS: list[Params] = [
    {"kernel_size": 2},
    {"kernel_size": (2, 3), "stride": 2, "padding": 1},
    {"kernel_size": 2, "dilation": 2, "padding": (1, 0)},
    {"kernel_size": (3, 2), "stride": (1, 3)},
    {"kernel_size": [2]},
    {"kernel_size": 2, "shape": (3, 4, 5)},
]
FOLD_OPTIONS: list[Params] = [
    {"output_size": (4, 5), "kernel_size": 2},
    {"output_size": (6, 8), "kernel_size": 2, "stride": 2},
    {"output_size": (2, 5), "kernel_size": 2, "padding": (1, 0)},
    {"output_size": (5, 6), "kernel_size": 2, "dilation": 2},
    {"output_size": (3, 3), "kernel_size": 2, "padding": 1, "dilation": (2, 1)},
    {"output_size": (4, 5), "kernel_size": 2, "shape": (8, 12)},
]
TENSOR_UNFOLD_OPTIONS: list[Params] = [
    {"dimension": axis, "size": size, "step": step}
    for axis, size, step in ((-1, 2, 1), (2, 3, 2), (1, 1, 3), (-1, "half_width", 1), (-1, 0, 1))
] + [{"dimension": 0, "size": 1, "step": 1, "shape": ()}]
_SHUFFLE_SHAPES = ((2, 36, 3, 2), (36, 3, 2), (2, 2, 36, 1, 2), (0, 36, 3, 2))
SHUFFLE_OPTIONS: list[Params] = [
    {"upscale_factor": factor, "shape": shape} for shape in _SHUFFLE_SHAPES for factor in (2, 3)
]
UNSHUFFLE_OPTIONS: list[Params] = [
    {"downscale_factor": factor, "shape": (*shape[:-3], 2, 6, 12)}
    for shape in _SHUFFLE_SHAPES
    for factor in (2, 3)
]

_CALLS = [
    *_make_interpolate_calls("nearest", (2, 1, 3)),
    *_make_interpolate_calls("nearest-exact", (1, 2, 3)),
    *_make_interpolate_calls("area", (1, 2, 3)),
    *_make_interpolate_calls("linear", (1,)),
    *_make_interpolate_calls("linear", (1,), align_corners=1),
    *_make_interpolate_calls("trilinear", (3,)),
    *_make_interpolate_calls("trilinear", (3,), align_corners=1),
    *_make_interpolate_calls("bilinear", (2,)),
    *_make_interpolate_calls("bilinear", (2,), align_corners=1),
    *_make_interpolate_calls("bilinear", (2,), antialias=1),
    *_make_interpolate_calls("bilinear", (2,), align_corners=1, antialias=1),
    *_make_interpolate_calls("bicubic", (2,)),
    *_make_interpolate_calls("bicubic", (2,), align_corners=1),
    *_make_interpolate_calls("bicubic", (2,), antialias=1),
    *_make_interpolate_calls("bicubic", (2,), align_corners=1, antialias=1),
    Call("interpolate", "F.interpolate(x, ...)", HALF_SIZE_OPTIONS, INTERP_DATA),
    Call("interpolate", "nn.Upsample(...)", UPSAMPLE_OPTIONS, INTERP_DATA, "layer"),
    Call("pad", "F.pad(x, ...)", CONSTANT_PAD_OPTIONS, COPY_DATA),
    Call("pad", "F.pad(x, ...)", _list_pad_options("reflect"), COPY_DATA),
    Call("pad", "F.pad(x, ...)", _list_pad_options("replicate"), COPY_DATA),
    Call("pad", "F.pad(x, ...)", _list_pad_options("circular"), COPY_DATA),
    Call(
        "pad",
        "F.pad(x, (0, -x.shape[-1] % 4, 0, -x.shape[-2] % 4))",
        data=COPY_DATA,
        form="to_multiple",
    ),
    Call("pad", "nn.ConstantPad2d(...)", CONSTANT_LAYER_OPTIONS, COPY_DATA, "constant_layer"),
    Call("pad", "nn.ReflectionPad2d(...)", REFLECT_LAYER_OPTIONS, COPY_DATA, "reflect_layer"),
    Call(
        "affine_grid",
        "F.affine_grid(x, ...)",
        GRID_2D_OPTIONS,
        INTERP_DATA,
        shape=(2, 2, 3),
        static_axes=(0, 1, 2),
    ),
    Call(
        "affine_grid",
        "F.affine_grid(x, ...)",
        GRID_3D_OPTIONS,
        INTERP_DATA,
        shape=(2, 3, 4),
        static_axes=(0, 1, 2),
    ),
    Call(
        "affine_grid",
        "F.affine_grid(x[:, 0, :2, :3], x.shape, False)",
        data=INTERP_DATA,
        form="own_size",
    ),
    Call("pixel_shuffle", "F.pixel_shuffle(x, ...)", SHUFFLE_OPTIONS, COPY_DATA, static_axes=(-3,)),
    Call(
        "pixel_unshuffle",
        "F.pixel_unshuffle(x, ...)",
        UNSHUFFLE_OPTIONS,
        COPY_DATA,
        static_axes=(-3,),
        size_step=6,
    ),
    Call(
        "channel_shuffle",
        "F.channel_shuffle(x, ...)",
        [{"groups": 2}],
        COPY_DATA,
        shape=(2, 6, 3, 4),
    ),
    Call("unfold", "F.unfold(x, ...)", UNFOLD_OPTIONS, COPY_DATA),
    Call("unfold", "x.unfold(...)", TENSOR_UNFOLD_OPTIONS, COPY_DATA, "method"),
    Call(  # The windows' indices are too many to fold. TorchScript would unroll `x.unfold`.
        "unfold",
        "torch.unfold_copy(x, -1, 2, 1)",
        form="long_axis",
        shape=(2**18 + 2,),
        dynamic_count=0,
        dtypes=("f32",),
        is_drawn=False,
    ),
    Call(
        "fold", "F.fold(x, ...)", FOLD_OPTIONS, INTERP_DATA, shape=(2, 8, 12), static_axes=(-1, -2)
    ),
]

FAMILY = build_family("resizing", _CALLS, position=5)
