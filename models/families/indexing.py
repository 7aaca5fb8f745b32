"""The `indexing` family: indexing, gather, scatter, embedding, search and order statistics.

Writes without a reduction use unique indices, because torch leaves the order of writes unspecified.
"""

from functools import partial

from opparity.models.families.reductions import DISTINCT_DATA, MIN_MAX_DATA
from opparity.models.families.table import DataSets, build_family, define_call

DYADIC_DATA = DataSets(("dyadic",), ("dyadic",))
REPEATED_DATA = DataSets(("repeats",), ("repeats",))
_NAN_DATA = DataSets(("distinct", "some_nan"), ("distinct",))

define = partial(define_call, data=DYADIC_DATA)
read = partial(define_call, op="index")
write = partial(define, op="index_put")

GATHER = "dim=1|0|-1,index=i3x2x3 index=i3x6x5|j3x2x3|i3x0x5|i1x1x1 shape=0x4,index=i0x2"
SCALAR_INDEX = "shape=scalar,dim=0|-1,index=z|z1 shape=4,dim=0,index=i"
SCATTER = (
    "dim=1|0|-1,index={0}3x2x3,src=t3x2x3 src=t3x4x5 index={0}3x0x3,src=t3x0x3 "
    "shape=scalar,dim=0,index=z,src=t shape=4,dim=0,index={0}3,src=t3 shape=4,dim=0,index=i,src=t"
)
ALONG_AXIS = (
    "dim=1,index={0}2,source=t3x2x5 dim=0,source=t2x4x5 dim=-1,source=t3x4x2 "
    "index={0}0,source=t3x0x5 index=i,source=t3x1x5 shape=scalar,dim=0,index=z1,source=t"
)
REDUCE = "reduce=sum|mean|prod|amax|amin,include_self=true|false"
BAGS = (
    "indices=i4x2,mode=sum|mean|max mode=sum|mean|max,padding_idx=1|-2 indices=j4x2|i4x1|i0x2 "
    "per_sample_weights=t4x2 per_sample_weights=t4x2,padding_idx=0"
)
OFFSET_BAGS = (
    "indices=i6,offsets=0+2+5,mode=sum|mean|max offsets=0+2+2+6,mode=sum|mean|max "
    "offsets=0+2+6|0+2+4,include_last_offset=true,mode=sum|mean|max "
    "padding_idx=1,mode=sum|mean|max per_sample_weights=t6 offsets=0+ indices=i0,offsets=0+0"
)
UNIQUE = "return_inverse=true|false,return_counts=true|false shape=scalar|0|7"
SEARCH = (
    "input=t3x4x2,right=false|true side=right out_int32=true input=t3x4x0 "
    "shape=7,input=t2x3|t,right=false|true shape=0,input=t3"
)
QUANTILE = (
    "q=0.3 dim=1|-1,keepdim=false|true q=0.0|1.0|p2 dim=0,q=p2 "
    "dim=1,interpolation=lower|higher|midpoint|nearest"
)
SLICES = (
    "start=1,end=3,step=1 start=none|-2|4|-9,end=none|-1|9|0 step=2|7,start=0|1,end=none "
    "shape=0x4x5 shape=3x0x5"
)

_CALLS = [
    read("x[{index}]", "index=i2|n2x3|i|j2|i0|b3|b3x4|b3x4x5|b", dynamic_count=7),
    read("x[:, {index}]", "index=n2|i2x3|i|b4|b4x5|i0", form="second"),
    read("x[..., {index}, None]", "index=n2|i2x3|b5|b4x5", form="last"),
    read("x[{a}, {b}]", "a=n2,b=n2 a=i2x1,b=i6 a=i b=i a=b3,b=i1 a=i0,b=i0", form="adjacent"),
    read("x[{a}, :, {b}]", "a=n2,b=n2 a=i2x1,b=i6 a=i a=b3,b=i1 shape=3x4x5x6", form="apart"),
    read("x[:, {a}, {b}]", "a=n2,b=n2 a=i2x1,b=i6 shape=3x4x5x6 a=b4,b=i1", form="trailing"),
    read("x[:, {a}, :, {b}]", "shape=3x4x5x6,a=n2,b=n2 a=i2x1,b=i7", form="interleaved"),
    read("x[:, 1, {b}]", "b=n2|i2x3|b5", form="integer"),
    read("x[[0, -1], 1:, [2, 0]]", form="lists"),
    read("x[x > 0]", form="condition"),
    read("z[{index}]", "index=n2|b3", form="complex", dtypes=("f32",)),
    define("aten._unsafe_index(x, [None, {index}])", "index=i2|i2x3"),
    write(
        "x.index_put(({a},), ...)",
        "a=u2,values=t2x4x5|t|t5|t4x1 a=u2x1,values=t4x5 a=i,values=t4x5",
    ),
    write(
        "x.index_put(({a},), accumulate=True, ...)",
        "a=n6,values=t6x4x5|t|t5 a=i2x6,values=t2x6x4x5 a=b3|b3x4|b3x4x5,values=t a=i0,values=t",
        form="accumulate",
    ),
    write("x.index_put(({a},), ...)", "a=b3x4x5|b3x4|b3,values=t|t1 a=b3,values=t4x5", form="mask"),
    write(
        "x.index_put(({a}, {b}), ...)",
        "a=u2,b=n2,values=t2x5|t|t5 a=u2x1,b=u3,values=t2x3x5|t3x1 a=i,b=u2 a=i6,b=i6,values=t6x5,"
        "accumulate=true a=b3,b=i1,values=t",
        form="adjacent",
    ),
    write(
        "aten.index_put(x, [{a}, None, {b}], ...)",
        "a=u2,b=n2,values=t2x4|t|t4 a=u2x1,b=u3,values=t2x3x4 accumulate=true a=b3,b=i1,values=t",
        form="apart",
    ),
    write(
        "aten.index_put(x, [None, {a}], ...)",
        "a=u2,values=t3x2x5|t|t2x1 a=b4|b4x5,values=t a=n6,values=t3x6x5,accumulate=true",
        form="second",
    ),
    write(
        "aten.index_put(x, [None, {a}, {b}], ...)",
        "a=u2,b=n2,values=t3x2|t2 a=u2x1,b=u3,values=t3x2x3 shape=3x4x5x6,values=t3x2x6",
        form="trailing",
    ),
    write("x.index_put(({a},), x[{a}] * 2, ...)", "a=b3|b3x4|b3x4x5 accumulate=true", form="rows"),
    write("[y := x.clone(), y.__setitem__(y > 0, {value})][0]", "value=2|t", form="assignment"),
    write(
        "[y := x.clone(), y.__setitem__((slice(1, None), {a}), {value})][0]",
        "a=u2|1|-1,value=2|t5",
        form="sliced_assignment",
    ),
    define("aten._unsafe_index_put(x, [{a}], ...)", "a=u2,values=t2x4x5 accumulate=true"),
    define("torch.gather", f"{GATHER} {SCALAR_INDEX}"),
    define("torch.take", "index=i6|n2x3|i|i0"),
    define(
        "torch.take_along_dim", "indices=i3x2x5,dim=1 indices=i1x2x1|n3x2x5 indices=i6,dim=none"
    ),
    define("torch.index_select", f"dim=1|0|-1,index=i6 index=j2|i|i0 shape=0x4 {SCALAR_INDEX}"),
    define("torch.masked_select", "mask=b3x4x5|b5|b4x1|b shape=scalar,mask=b|b3"),
    define("torch.masked_scatter", "mask=b3x4x5|b5|b4x1|b,source=t3x4x5 source=t99 shape=5"),
    define("torch.scatter", SCATTER.format("u") + " index=j1x1x1"),
    define("torch.scatter", "dim=1|-1,index=i3x2x3,value=2|2.5|true index=i3x0x3", form="value"),
    define("torch.scatter", "dim=1,index=i3x2x3,value=2,reduce=add|multiply", form="reduce"),
    define("torch.scatter_add", SCATTER.format("i") + " index=j3x2x3"),
    define("torch.scatter_reduce(x, reduce='sum', ...)", SCATTER.format("i")),
    define(
        "torch.scatter_reduce",
        f"dim=1,index=i3x6x3,src=t3x6x3,{REDUCE} src=t3x7x5,{REDUCE} "
        f"shape=scalar,dim=0,index=z,src=t,{REDUCE} index=i3x0x3,src=t3x0x3,{REDUCE}",
        form="reductions",
        dynamic_count=4,
    ),
    *(
        define(
            f"torch.scatter_reduce(x, 1, {{index}}, x.flip(0), {reduce!r}, ...)",
            "index=i3x4x5,include_self=false|true",
            form=reduce,
            data=MIN_MAX_DATA,
            dtypes=("f32", "f16", "bf16", "f64", "i32", "i64", "bool"),
        )
        for reduce in ("amax", "amin")
    ),
    define("torch.index_add", ALONG_AXIS.format("i") + " alpha=2|0.5 index=j2"),
    define("torch.index_copy", ALONG_AXIS.format("u")),
    define("torch.index_fill", f"dim=1|0|-1,index=n2,value=2 value=t index=i|i0 {SCALAR_INDEX}"),
    define("torch.index_reduce(x, reduce='amax', ...)", ALONG_AXIS.format("i")),
    define(
        "torch.index_reduce",
        "dim=1,index=i6,source=t3x6x5,reduce=mean|prod|amax|amin,include_self=true|false",
        form="reductions",
    ),
    define("torch.put", "index=u3,source=t3 index=n2x3,source=t6,accumulate=true index=i,source=t"),
    define("torch.select", "dim=1|0|-1,index=2|-1 shape=4,dim=0 shape=0x4"),
    define("x[:, x.shape[1] - 2]", op="select", form="from_size"),
    define("z.select(...)", "dim=1|-1,index=2", form="complex", dtypes=("f32",)),
    define("x[:, {start}:{end}:{step}]", SLICES, op="slice", dynamic_count=8),
    define("x[1:, :x.shape[1] // 2, x.shape[0] - 2:]", op="slice", form="from_size"),
    define("z[1:, :, ::2]", op="slice", form="complex", dtypes=("f32",)),
    define("aten.slice(z, ...)", "dim=-1|-2,start=1,end=3", form="complex_axis", dtypes=("f32",)),
    define("torch.narrow", "dim=1|-1,start=1|-3,length=2 start=-2 length=0 start=i,length=1"),
    define("torch.select_scatter", "src=t3x5,dim=1,index=2|-1 src=t3x4,dim=-1 shape=4,src=t,dim=0"),
    define(
        "torch.slice_scatter",
        "src=t3x2x5,dim=1,start=1,end=3 start=-2,end=none|99 start=none,end=2 start=0,end=4,step=2 "
        "src=t3x4x5,start=0,end=4|none src=t3x0x5,end=1|0 src=t3x4x2,dim=-1 start=-99,end=-2",
        dynamic_count=4,
    ),
    define("torch.diagonal_scatter", "shape=3x4,src=t3 offset=1 offset=-1,src=t2 dim1=1,dim2=0"),
    define("F.embedding({indices}, x, ...)", "shape=4x5,indices=i2x3|i|j6|i0 padding_idx=1|-1"),
    define(
        "F.embedding({indices}, x * 2, ...)",
        "shape=4x5,indices=i2x3,max_norm=1.5 norm_type=1.0|3.0|inf max_norm=99.0",
        form="max_norm",
    ),
    define("F.embedding_bag({indices}, x, ...)", f"shape=3x5,{BAGS}"),
    define(
        "F.embedding_bag({indices}, x, torch.tensor({offsets}), ...)",
        f"shape=3x5,{OFFSET_BAGS}",
        form="offsets",
    ),
    *(
        define(
            f"aten.{name}(x, {{indices}}, torch.tensor([0, 2, 2]), ...)[0]",
            "shape=3x5,indices=i6,mode=0|1|2",
            dtypes=("f32", "f16"),
        )
        for name in ("_embedding_bag", "_embedding_bag_forward_only")
    ),
    define("F.one_hot", "num_classes=3|5|-1 shape=scalar|0", data=REPEATED_DATA, dtypes=("i64",)),
    define("torch.nonzero", "- shape=scalar|0x3|7 as_tuple=true", data=REPEATED_DATA),
    define("torch.argwhere", "- shape=scalar|7", data=REPEATED_DATA),
    define("torch.nonzero_static", "size=4|99 fill_value=7,size=99", data=REPEATED_DATA),
    define("torch.unique", UNIQUE, data=REPEATED_DATA),
    define("torch.unique", f"shape=7x2,dim=0|-1,{UNIQUE}", form="dim", data=REPEATED_DATA),
    define("aten._unique", "return_inverse=true|false", data=REPEATED_DATA),
    define(
        "torch.unique_consecutive",
        f"{UNIQUE} shape=7x2|7,dim=0|-1,return_inverse=true|false",
        data=REPEATED_DATA,
    ),
    define(
        "torch.bincount",
        "shape=7 minlength=2|6 weights=f7 shape=0,minlength=0|3",
        data=REPEATED_DATA,
        dtypes=("i64", "i32", "u8"),
    ),
    define("torch.histc", "bins=4,min=-1,max=1 bins=1|3 min=0,max=0 min=0,max=0.5 shape=scalar|0"),
    define("torch.searchsorted(x.sort().values, ...)", SEARCH),
    define("torch.searchsorted(x, sorter=x.argsort(), ...)", "input=t3x4x2", form="sorter"),
    define("torch.searchsorted(x.sort().values, 0.25, ...)", "shape=7 right=true", form="number"),
    define(
        "torch.bucketize(x, {boundaries}.sort().values, ...)",
        "boundaries=t6|t1|t0,right=false|true out_int32=true shape=scalar",
        data=DataSets(("dyadic", "some_nan", "some_inf"), ("dyadic",)),
    ),
    define("torch.bucketize({input}, x.sort().values)", "shape=3,input=t9x9", form="boundaries"),
    define("torch.isin", "test_elements=t2|t2x9|t|t0 invert=true shape=scalar"),
    define(
        "torch.argsort", "- dim=0|1,descending=true stable=true shape=scalar", data=DISTINCT_DATA
    ),
    define("torch.argsort", "stable=true descending=true", form="ties", data=REPEATED_DATA),
    define("torch.msort", "- shape=scalar", data=MIN_MAX_DATA),
    define("torch.nanmedian", "- shape=scalar|4", data=_NAN_DATA),
    define("torch.nanmedian(x, ...)[0]", "dim=1|-1 keepdim=true", form="dim", data=_NAN_DATA),
    define("torch.quantile", QUANTILE, data=_NAN_DATA),
    define("torch.nanquantile", QUANTILE, data=_NAN_DATA),
    define("torch.mode(x, ...)[0]", "- dim=0|1,keepdim=true shape=scalar", data=REPEATED_DATA),
]

FAMILY = build_family("indexing", _CALLS, position=10)
