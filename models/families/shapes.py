"""The `shapes` family: views, splits, joins, copies and tensor creation."""

from functools import partial

from opparity.models.families.table import DataSets, build_family, define_call

define = define_call
complex_call = partial(define_call, form="complex", dtypes=("f32",))
size_call = partial(define_call, form="from_size")
# These calls use only the shape or the dtype of `x`.
create = partial(define_call, dtypes=("f32",), dynamic_count=0)
sample = partial(define_call, dtypes=("f32",), is_random=True)

DEGENERATE = "shape=scalar|0x4|1"
AXES = "dim=1|0|-1 shape=3x0x5 shape=4,dim=0"
RESHAPE = "size=-1+ size=3+-1|-1+5|1+3+20|3+4+5 shape=0x4,size=4+0|2+0+2|-1+2 shape=1,size=empty"
DIAGONAL = "- offset=1|-1|9|-9 dim1=2|-1,dim2=0|1 dim1=1,dim2=0,offset=1|-2 shape=4x4|0x3"
TRIANGLE = "- diagonal=1|-1|9|-9 shape=0x4|4x4"
JOIN = "other=t3x4x5,dim=1|0|-1 other=f3x4x5|i3x4x5|b3x4x5 shape=0x4,other=t0x4"
CAT = f"{JOIN} other=t3x2x5|t3x0x5|t0 shape=0,other=t3x4|t0,dim=0|-1 shape=3x0x5,other=t3x0x5"
STACK = "other=t3x4x5 shape=4,other=t4 shape=scalar,other=t shape=3x4,other=t3x4"
SPLIT = "size=2,dim=1|0|-1 size=1|4|9 size=1+3|0+4|4+ shape=3x0x5,size=2|0"
CHUNK = "chunks=2|3|1|4|9,dim=1 dim=0|-1 chunks=4,dim=-1 shape=3x0x5"
DTYPES = "out_dtype=f16|f64|i64|i32|u8|bool"
FLOAT_DTYPES = "- out_dtype=f16|f64"
INTEGER_DTYPES = "- out_dtype=i32|f32"
ARANGE = (
    "start=0,end=5,step=1|2|0.5 start=-2.5|1,end=4|4.5 start=5,end=0,step=-2|-0.5 end=0 "
    "start=0.1,end=1,step=0.1|0.3 out_dtype=f16|f64|i32|f32|u8 start=0.5,step=1.5,out_dtype=i64 "
    "start=16777217,end=16777220 start=0,end=0.9,step=0.3,out_dtype=f64"
)
LINSPACE = (
    "start=-1,end=2,steps=5|1|0|2 start=0.1,end=0.7,out_dtype=f64|f16 start=t,end=t "
    "start=4.3|-7,end=-3|50,steps=50|7,out_dtype=i64|i32"
)
WINDOW = "length=8|7|1|0 periodic=false|true out_dtype=f64|f16"
STRIDED = "size=2+3,stride=5+1|1+2|0+1 storage_offset=3 size=empty,stride=empty size=0+3"
REPEAT = "repeats=2+1+3|1+1+1|2+1+2+1|0+1+2 shape=scalar,repeats=2+|empty"
QUANTIZE = (
    "scale=0.1|0.25,zero_point=0|3,quant_min=-128,quant_max=127 quant_min=0,quant_max=255|127"
)
TENSOR_OPTIONS = "layout=torch.strided, device='cpu', memory_format=torch.preserve_format"
_CAST_DATA = DataSets(("0to9",))

_CALLS = [
    define("x.view({size})", RESHAPE),
    size_call("x.view(x.shape[0], -1, x.shape[2] * 2)", "shape=3x4x5", dtypes=("f32",)),
    complex_call("z.view({size})", "size=-1+ size=3+-1"),
    define("x.view(torch.int32)", form="dtype", dtypes=("f32", "i64")),
    define("x.reshape({size})", f"{RESHAPE} shape=scalar,size=1+1"),
    size_call("x.transpose(0, 1).reshape(x.shape[2], -1)", op="reshape"),
    complex_call("z.reshape({size})", "size=-1+ size=3+-1"),
    *(
        define(source, op=op, form="no_elements", static_axes=(1, 2), dtypes=("f32",))
        for op, source in {
            "view": "x[:, :0].view(x.shape[0], 0, 7)",
            "reshape": "x[:, :0].mT.reshape(x.shape[0], 0, 7)",
            "flatten": "x[:, :0].flatten(1)",
            "unflatten": "x[:, :0].unflatten(2, (5, 1))",
            "cat": "torch.cat([x[:, :0].reshape(x.shape[0], 0, 5), x], 1)",
        }.items()
    ),
    define("aten.view_copy", RESHAPE),
    define("aten._unsafe_view", RESHAPE),
    define("x.view_as({other})", "other=t5x4x3 shape=0x4,other=t4x0"),
    define("x.reshape_as({other})", "other=t5x4x3 shape=0x4,other=t4x0"),
    define(
        "torch.flatten", f"- start_dim=1|-2|2 end_dim=1|-2|0 {DEGENERATE} shape=0x4x5,start_dim=1"
    ),
    define("torch.flatten", "shape=3x4x5x2,start_dim=1|0,end_dim=2 shape=3x4x0x2", form="middle"),
    complex_call("z.flatten(...)", "start_dim=1|0"),
    define("torch.unflatten", "dim=1|-2,sizes=2+2|-1+2|4+ shape=0x4x5 shape=3x0,sizes=0+2|2+0"),
    define("torch.ravel", f"- {DEGENERATE}"),
    define(
        "torch.squeeze", f"shape=3x1x5x1 dim=1|-1|0|1+3|0+1|empty {DEGENERATE}", static_axes=(1, 3)
    ),
    define("torch.squeeze", "dim=0|-1|0+1 shape=scalar|1|0x4,dim=0", form="other_size"),
    complex_call("z.squeeze(...)", "shape=3x1x1 dim=1|-1|0", static_axes=(1, 2)),
    define("torch.unsqueeze", "dim=1|0|-1|3|-4 shape=scalar|0x4,dim=0|-1"),
    complex_call("z.unsqueeze(...)", "dim=1|0|-1|-2"),
    define("x.permute({dims})", "dims=2+0+1|-1+-3+1|0+1+2 shape=scalar,dims=empty shape=3x0x5"),
    complex_call("z.permute({dims})", "dims=2+0+1|-1+-3+1"),
    define("torch.transpose", "dim0=0|-1,dim1=1|-1 shape=scalar,dim1=0|-1 shape=0x4"),
    complex_call("z.transpose(...)", "dim0=0|-1,dim1=1|-2"),
    define("torch.t", "shape=3x4|4|scalar"),
    complex_call("z.t()", "shape=3x4|4"),
    *(define(f"x.{name}", "shape=3x4|3x4x5|scalar", op=name) for name in ("T", "H", "mT", "mH")),
    *(complex_call(f"z.{name}", "shape=3x4", op=name) for name in ("mT", "mH")),
    define("torch.movedim", "source=0|-1,destination=1|-1 source=0+1,destination=2+0"),
    define(
        "x.expand({size})", "shape=3x1x5,size=-1+4+-1|2+-1+-1+-1|3+0+5 shape=scalar,size=2+|empty"
    ),
    size_call("x[:, :1].expand(2, -1, x.shape[0], -1)"),
    complex_call("z.expand({size})", "size=2+-1+-1+-1"),
    define("x.expand_as({other})", "shape=1x5,other=t3x4x5|t0x5", static_axes=(0,)),
    define("torch.broadcast_to(x, {size})", "shape=3x1,size=3+4|2+-1+4|3+0"),
    define("torch.broadcast_tensors(x, {other})", "other=t5|t2x1x1x1|t|i4x1"),
    *(define(f"torch.atleast_{rank}d", "shape=scalar|4|3x4|3x4x5|0") for rank in "123"),
    *(
        define(f"torch.atleast_{rank}d(x, {{other}})", "other=t|t2|t2x3", form="sequence")
        for rank in "123"
    ),
    define("torch.as_strided", STRIDED),
    define("torch.as_strided(x[1:], ...)", STRIDED, form="of_slice"),
    define("torch.as_strided(x.mT, ...)", STRIDED, form="of_transpose"),
    define("torch.as_strided_scatter", "src=t2x3,size=2+3,stride=5+1|1+2 storage_offset=3"),
    define("x + x[1:].storage_offset()", dtypes=("f32",)),
    define("torch.diagonal", DIAGONAL, dynamic_count=4),
    define("torch.diagonal_copy", DIAGONAL),
    define(
        "torch.diagonal", "shape=3x4", form="non_finite", data=DataSets(("some_nan", "some_inf"))
    ),
    define("torch.diag", "shape=4|3x4,diagonal=0|1|-2"),
    define("torch.diag_embed", "- offset=1|-2 dim1=0,dim2=2 shape=0x4"),
    define("torch.diagflat", "shape=2x3 offset=1"),
    define("torch.block_diag(x, {other})", "shape=3x4,other=t2x2|t2|t|t0x2"),
    define("torch.trace", "shape=3x4|4x4|0x0"),
    define("torch.tril", TRIANGLE),
    define("torch.triu", TRIANGLE),
    size_call("torch.triu(x, x.shape[2] - x.shape[1])"),
    define("torch.flip", "dims=1+|0+-1|empty shape=scalar|0x4|1,dims=0+"),
    complex_call("z.flip({dims})", "dims=1+|-1+"),
    define("torch.rot90", "k=1|2|-1|4 dims=2+0"),
    define(
        "torch.roll",
        "shifts=1|-2|9|-9|0,dims=1 dims=-1|0 shifts=1+-2,dims=0+-1|1+1 dims=empty,shifts=2|-70 "
        "shape=0x4|3x0",
        dynamic_count=4,
    ),
    size_call("torch.roll(x, x.shape[2] // 2, -1)"),
    complex_call("z.roll(...)", "shifts=1|-7,dims=1|-1|empty"),
    define("torch.cat([x, {other}], ...)", CAT),
    define("torch.cat([x, {other}, x], ...)", "other=t0|t3x0x5,dim=1", form="three"),
    define("torch.cat([x], ...)", "dim=0|-1", form="single"),
    complex_call("torch.cat([z, z], ...)", "dim=1|-1|-2"),
    define("torch.concat([x, {other}], ...)", JOIN),
    define("torch.concatenate([x, {other}], ...)", JOIN),
    define("torch.stack([x, {other}], ...)", f"{JOIN} dim=3|-4 shape=scalar,other=t,dim=0|-1"),
    complex_call("torch.stack([z, z], ...)", "dim=1|-1|-2"),
    *(define(f"torch.{name}stack([x, {{other}}])", STACK) for name in ("h", "v", "d", "column_")),
    define("x.split({size}, ...)", SPLIT, static_axes=(1,)),
    size_call("x.split([1, x.shape[1] - 3, 2], 1)"),
    define("x.split((x.shape[1] + 1) // 2, 1)", form="halves"),
    define("x.split(2, 1)[0]", form="first"),
    complex_call("z.split({size}, ...)", "size=2|1+3,dim=1|-2", static_axes=(1,)),
    define("x.unsafe_split({size}, ...)", "size=2|3,dim=1|-1", static_axes=(1, 2)),
    define("torch.chunk", CHUNK, dynamic_count=4),
    define("torch.chunk", "chunks=2,dim=1", form="even", size_step=2),
    complex_call("z.chunk(...)", "chunks=2,dim=1|-1", static_axes=(1, 2)),
    define(
        "torch.tensor_split(x, {size}, ...)",
        f"size=3,dim=1|-1 size=2|1|6|1+3|3+1|-1+9 {AXES}",
        dynamic_count=2,
    ),
    define("torch.tensor_split(x, {size}, 1)", "size=1+3|-2+|2", form="indices", dynamic_count=3),
    *(define(f"torch.{name}split(x, {{size}})", "shape=4x6x2,size=2|1+3") for name in "hvd"),
    define("torch.unbind", "dim=1|0|-1 shape=4,dim=0 shape=3x1x5", static_axes=(1,)),
    complex_call("z.unbind(...)", "dim=1|-1", static_axes=(1, 2)),
    define("x.repeat({repeats})", REPEAT),
    size_call("x.repeat(x.shape[1], 1, 2)"),
    complex_call("z.repeat({repeats})", "repeats=2+1+3|2+1+2+1"),
    define("x.tile({repeats})", f"{REPEAT} repeats=2+|2+3|empty"),
    size_call("x.tile((x.shape[1], 2))"),
    define(
        "torch.repeat_interleave",
        "repeats=2|1|0,dim=1 dim=0|-1|none repeats=i4|i1|i|j4 repeats=i5,dim=-1 shape=scalar|0x4,"
        "dim=none shape=3x0|0x4 output_size=8 shape=7,repeats=i7,dim=none|0",
        dynamic_count=7,
    ),
    size_call("x.repeat_interleave(x.shape[0], 1)"),
    define(
        "torch.repeat_interleave",
        "shape=7|1|0",
        form="counts",
        data=DataSets((), ("repeats",)),
        dtypes=("i64", "i32"),
    ),
    define("torch.meshgrid(x, {other}, ...)", "shape=4,other=t3|t,indexing=ij|xy"),
    define("torch.cartesian_prod(x, {other})", "shape=4,other=t3"),
    define("torch.diff", "- dim=0|1 n=2|0|9 prepend=t3x4x1,append=t3x4x2"),
    define("torch.clone", f"- {DEGENERATE}"),
    define("x.mT.contiguous()"),
    define("x[None].contiguous(memory_format=torch.channels_last)", form="channels_last"),
    define("x.detach() * 2"),
    define("aten.alias(x) * 2"),
    define("x.clone().copy_({other})", "other=t3x4x5|t5|t|i3x4x5|b5", op="copy"),
    define("x.clone().fill_({value})", "value=2|2.5|true|t|i shape=scalar|0x4", op="fill"),
    define("x.clone().zero_()", op="zero"),
    define("x.to(...)", f"out_dtype=f32|bf16 {DTYPES}", data=_CAST_DATA),
    define("x.type_as({other})", "other=f|i|b", data=_CAST_DATA),
    define("x.sum_to_size({size})", "size=4+1|1+1+1|3+4+5|empty", data=DataSets(("repeats",))),
    *(
        define(f"F.{name}(x, training=False, ...)", "p=0.5|0.0|1.0")
        for name in ("dropout", "dropout1d", "alpha_dropout")
    ),
    define("aten.native_dropout", "p=0.5|0.0,train=false"),
    create("torch.arange({start}, {end}, {step}, ...) + x.numel() * 0", ARANGE),
    *(
        create(f"torch.arange({arguments}, ...)", f"- {DTYPES}", form=form, dynamic_count=2)
        for form, arguments in {
            "end": "x.shape[1]",
            "start": "2, x.shape[1]",
            "step": "x.shape[1], 0, -2",
            "fraction": "0, 1, 1 / x.shape[1]",
        }.items()
    ),
    create("(torch.linspace(...), x)", LINSPACE),
    size_call("torch.linspace(0, x.shape[1] - 1, x.shape[2])", dtypes=("f32",)),
    create("(torch.logspace(...), x)", "start=-1,end=2,steps=5|1 base=2.0"),
    create("torch.eye(x.shape[0], ...)", f"- m=2|0|5 {DTYPES}", dynamic_count=1),
    *(
        create(f"torch.{name}_indices(*x.shape, ...)", "shape=3x4 offset=1|-1|9 out_dtype=i32")
        for name in ("tril", "triu")
    ),
    *(define(f"torch.{name}_like", f"- {DTYPES} {DEGENERATE}") for name in ("zeros", "ones")),
    define("torch.full_like", f"fill_value=2|2.5|true|0.1|-inf {DTYPES} {DEGENERATE}"),
    define("torch.full_like", "fill_value=0.1", form="rounding", dtypes=("f64", "f16")),
    *(
        create(f"torch.{name}(x{arguments}, {TENSOR_OPTIONS})", form="options")
        for name, arguments in {"zeros_like": "", "ones_like": "", "full_like": ", 2"}.items()
    ),
    define("torch.empty_like(x, ...).zero_()", f"- {DTYPES}"),
    *(
        create(f"torch.{name}(x.shape, ...)", f"- {DTYPES} {DEGENERATE}", dynamic_count=1)
        for name in ("zeros", "ones")
    ),
    create(
        "torch.full(x.shape, ...)",
        f"fill_value=2.5|2|true|width|9007199254740993 {DTYPES} {DEGENERATE} "
        "fill_value=0.1,out_dtype=f64",
    ),
    create("torch.empty(x.shape, ...).zero_()", f"- {DTYPES}"),
    create("torch.empty_strided(x.shape, x.stride(), ...).zero_()", f"- {DTYPES}"),
    *(
        define(f"x.new_{name}(x.shape[1:], ...)", f"- {DTYPES} shape=4")
        for name in ("zeros", "ones")
    ),
    define("x.new_full(x.shape[1:], ...)", f"fill_value=2|0.1|true|width {DTYPES}"),
    define("x.new_empty(x.shape[1:], ...).zero_()", f"- {DTYPES}"),
    define("x.new_empty_strided(x.shape, x.stride(), ...).zero_()", f"- {DTYPES}"),
    create("(torch.scalar_tensor({value}, ...), x)", f"value=2.5|2|true|width {DTYPES}"),
    define("x * torch.tensor({value})", "value=2|0.1|true|1+2+3+4+5|width"),
    *(
        create(f"(torch.{name}_window({{length}}, ...), x)", WINDOW)
        for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
    ),
    size_call("x * torch.hann_window(x.shape[-1])", dtypes=("f32",)),
    define("torch.fake_quantize_per_tensor_affine", QUANTIZE),
    define(
        "torch.fake_quantize_per_tensor_affine(x, {scale}.float(), {zero_point}, ...)",
        "scale=p|p1,zero_point=j,quant_min=-128,quant_max=127 quant_min=0,quant_max=255|127",
        form="tensors",
    ),
    define(
        "torch.fake_quantize_per_channel_affine(x, {scale}.float(), {zero_point}, ...)",
        "scale=p4,zero_point=j4,axis=1,quant_min=-128,quant_max=127 quant_min=0,quant_max=255|127 "
        "scale=p3,zero_point=j3,axis=0",
    ),
    # Each result is certain, so these check the shape, the dtype and the range of a random op.
    *(
        sample(f"torch.{name}(x.shape, ...).clamp(5, 5)", FLOAT_DTYPES)
        for name in ("rand", "randn")
    ),
    sample("torch.rand_like(x, ...).floor()", FLOAT_DTYPES),
    sample("torch.randn_like(x, ...).clamp(5, 5)", FLOAT_DTYPES),
    sample("torch.randint(1, x.shape, ...)", INTEGER_DTYPES),
    sample("torch.randint(-3, -2, x.shape, ...)", INTEGER_DTYPES, form="low"),
    sample("torch.randint_like(x, 1, ...)", INTEGER_DTYPES),
    sample("torch.randint_like(x, -3, -2, ...)", INTEGER_DTYPES, form="low"),
    *(
        sample(f"torch.{name}_like(x{arguments}, {TENSOR_OPTIONS}).clamp(5, 5)", form="options")
        for name, arguments in {"rand": "", "randn": "", "randint": ", 3"}.items()
    ),
    sample("torch.bernoulli((x > 0).to(x.dtype))"),
    sample("torch.bernoulli(x, ...)", "p=0.0|1.0", form="number"),
    sample("torch.normal(x, x * 0)"),
    sample("torch.normal(x, 0.0)", form="tensor_mean"),
    sample("torch.normal(2.0, x * 0)", form="tensor_std"),
    sample("torch.normal(2.0, {std}, x.shape)", "std=1e-30|0.0", form="numbers"),
    sample("x.clone().normal_(2.0, {std})", "std=1e-30|0.0", op="normal", form="method"),
    sample("torch.multinomial((x == x.amax(-1, True)) * 1.0, 1)", "shape=3x4|4"),
    sample(
        "torch.multinomial(x.exp(), 24).sort().values",
        "shape=3x24|24",
        form="permutation",
        dynamic_count=0,
        is_drawn=False,
    ),
    sample("F.dropout(x, training=True, ...)", "p=0.0|1.0", form="training"),
    define("x + x[0, 0, 0].item()", op="item"),
    *(
        define(f"x * torch.{name}(x, {{other}})", "other=t3x4x5", dtypes=("f32", "i64"))
        for name in ("equal", "allclose")
    ),
    define("x * torch.is_nonzero(x)", "shape=1", dtypes=("f32", "i64"), dynamic_count=0),
]

FAMILY = build_family("shapes", _CALLS, position=12)
