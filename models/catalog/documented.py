"""The `documented` suite, which has the shapes and tolerances of torch_npu's operator tests."""

from collections.abc import Iterator
from itertools import product

from opparity.models.families.sampling import get_non_default_arguments
from opparity.models.ids import format_id

PRECISIONS: dict[str, dict[str, float]] = {
    "avg_pool2d/dtype=f16,shape=1x3x147x147,kernel=3,stride=6x5,ceil_mode=1,data=0to1": {
        "prec16": 0.002
    },
    "avg_pool2d/dtype=f32,shape=1x3x147x147,kernel=3,stride=6x5,ceil_mode=1,data=0to1": {
        "prec": 0.0009
    },
    "avg_pool2d/dtype=f32,shape=128x32x7,kernel=4x5": {"prec": 0.0009},
    "avg_pool2d/dtype=f32,shape=18x43x12x400,kernel=13,stride=10,padding=6,ceil_mode=1": {
        "prec": 0.0009
    },
}

_POOLING_IDS = """
avg_pool2d/dtype=f32,shape=1x1x1x1,kernel=5,stride=3,padding=1,form=functional,raises=too_small,data=ones
max_pool1d/dtype=f32,shape=20x16x50,kernel=3,stride=2
max_pool2d/dtype=f32,shape=20x16x50x32,kernel=3,stride=2
max_pool3d/dtype=f32,shape=20x16x50x44x31,kernel=3,stride=2
max_unpool1d/dtype=f32,shape=1x1x8,kernel=2,stride=2,data=ramp
max_unpool2d/dtype=f32,shape=1x1x4x4,kernel=2,stride=2,data=ramp
max_unpool3d/dtype=f32,shape=20x16x51x33x15,kernel=3,stride=2
avg_pool1d/dtype=f32,shape=1x1x7,kernel=3,stride=2,data=ramp
avg_pool2d/dtype=f32,shape=20x16x50x32,kernel=3,stride=2
avg_pool3d/dtype=f32,shape=20x16x50x44x31,kernel=3,stride=2
lp_pool1d/dtype=f32,shape=20x16x50,norm_type=2,kernel=3,stride=2
lp_pool2d/dtype=f32,shape=20x16x50x32,norm_type=2,kernel=3,stride=2
adaptive_max_pool1d/dtype=f32,shape=32x16x16,output_size=4
adaptive_max_pool2d/dtype=f32,shape=1x3x8x9,output_size=2x3
adaptive_avg_pool1d/dtype=f32,shape=1x64x8,output_size=5
adaptive_avg_pool2d/dtype=f32,shape=1x64x8x9,output_size=5x7
adaptive_avg_pool3d/dtype=f32,shape=1x64x8x9x10,output_size=1x1x1
"""

# (input shape, shape of the `out` tensor). None means the input shape.
_FLOOR_OUT_SHAPES = (
    ("1024x32x7x7", None),
    ("1024x32x7", "1024x32"),
    ("1024x32", None),
    ("1024x32", "1024x20"),
    ("1024", "1024x1"),
    ("1024", None),
)
# (dtype, input shape, shape of the `out` tensor).
_RSQRT_OUT_SHAPES = (
    ("f16", "128x116x14x14", "256x116x1x1"),
    ("f16", "128x58x28x28", "58x58x1x1"),
    ("f16", "128x3x224x224", "3x3x3x3"),
    ("f32", "256x128x7x7", "128x128x3x3"),
    ("f32", "256x3x224x224", "3x3x7x7"),
    ("f32", "2x3x3x3", "3x1x3x3"),
    ("f32", "128x232x7x7", None),
)


def _format_elementwise_id(
    op: str, data: str, dtype: str, shape: str, **options: str | None
) -> str:
    params = {key: value for key, value in options.items() if value}
    return format_id(op, {"dtype": dtype, "shape": shape, **params, "data": data})


def _generate_ids() -> Iterator[str]:
    yield from PRECISIONS
    yield from _POOLING_IDS.split()
    dtypes, forms = ("f32", "f16"), (None, "inplace")
    shapes = ("256x1x1x1", "1024x32x7x7", "1024x32x7", "1024x32", "1024")
    for dtype, shape, form in product(dtypes, shapes, forms):
        yield _format_elementwise_id("floor", "1to100", dtype, shape, form=form)
    for dtype, (shape, buffer) in product(dtypes, _FLOOR_OUT_SHAPES):
        yield _format_elementwise_id("floor", "1to100", dtype, shape, form="out", buffer=buffer)
    for dtype, shape, form in product(dtypes, ("16", "16x32", "16x32x64", "16x32x64x128"), forms):
        yield _format_elementwise_id("rsqrt", "0to100", dtype, shape, form=form)
    for dtype, shape, out_shape in _RSQRT_OUT_SHAPES:
        for buffer in dict.fromkeys((None, out_shape)):
            yield _format_elementwise_id("rsqrt", "0to100", dtype, shape, form="out", buffer=buffer)
    image_shapes = ("2x100x1x28x28", "2x100x64x32x28")
    for shape, *args in product(image_shapes, ("bilinear", "nearest"), ("zeros", "border"), (1, 0)):
        params = {"dtype": "f32", "shape": shape, "size": "100x1x1"}
        arguments = get_non_default_arguments(*args)  # type: ignore[arg-type]
        yield format_id("grid_sampler_3d", {**params, **arguments, "data": "0to100"})
    for shape in ("2x1x1x3x3", "2x1x2x3x4"):
        yield f"grid_sampler_3d/dtype=f16,shape={shape},size=1x2x2,align_corners=1,data=0to10"


DOCUMENTED = tuple(_generate_ids())
