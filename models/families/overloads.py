"""The `overloads` family: ATen ops with their own translation, which torch's API seldom calls.

They occur in an `ExportedProgram` that is already decomposed, and in code that calls them by name.
"""

from functools import partial

from opparity.models.families.table import build_family, define_call

define = partial(define_call, dtypes=("f32", "f16"), retyped_count=0)
normalize = partial(define, dtypes=("f32", "f16", "bf16", "f64"), shape=(2, 4, 5), static_axes=(1,))
# An overload of an op that another family has is a form of the op `aten`.
overload = partial(define, op="aten", dynamic_count=0)

STATISTICS = "weight=t4,bias=t4,running_mean=t4,running_var=p4,momentum=0.1,eps=1e-05"
AFFINE = "weight=none,bias=none weight=none bias=none shape=3x4|2x4x5x3"
SHAPE_BY_RANK = {1: (2, 3, 5), 2: (2, 3, 4, 5), 3: (2, 3, 4, 5, 6)}
UPSAMPLE_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}

_CALLS = [
    normalize("aten.native_batch_norm(x, ...)[0]", f"{STATISTICS},training=false|true {AFFINE}"),
    normalize("aten.native_batch_norm", f"{STATISTICS},training=false", form="evaluation"),
    normalize(
        "aten.native_batch_norm",
        "weight=t4,bias=t4,running_mean=none,running_var=none,training=true,momentum=0.1,eps=0.5",
        form="statistics",
    ),
    normalize("aten._native_batch_norm_legit(x, ...)[0]", f"{STATISTICS},training=false|true"),
    normalize(
        "aten._native_batch_norm_legit.no_stats(x, ...)",
        f"weight=t4,bias=t4,training=true,momentum=0.1,eps=1e-05 {AFFINE}",
        "_native_batch_norm_legit",
        form="no_stats",
    ),
    normalize("aten._native_batch_norm_legit_functional", f"{STATISTICS},training=true"),
    normalize("aten._native_batch_norm_legit_no_training(x, ...)[0]", f"{STATISTICS} {AFFINE}"),
    normalize(
        "aten.native_layer_norm",
        "normalized_shape=5+,weight=t5,bias=t5,eps=1e-05 weight=none bias=none "
        "normalized_shape=4+5,weight=none,bias=none shape=0x5",
        static_axes=(-1,),
    ),
    normalize(
        "aten.native_group_norm(x, {weight}, {bias}, x.shape[0], 4, x.shape[2], ...)",
        "weight=t4,bias=t4,group=2|1|4,eps=1e-05 weight=none bias=none",
    ),
    normalize("aten._softmax", "dim=1|-1,half_to_float=false shape=scalar|0x4,dim=0"),
    normalize("aten._log_softmax", "dim=1|-1,half_to_float=false shape=scalar|0x4,dim=0"),
    normalize("aten._prelu_kernel", "weight=t1x4x1|t"),
    define("aten.constant_pad_nd", "pad=1+2|-1+2+0+1|empty value=2.5"),
    *(
        define(f"aten.{mode}_pad{rank}d(x, {{padding}} * {rank})", "padding=1+2|-1+2", shape=shape)
        for mode in ("reflection", "replication")
        for rank, shape in SHAPE_BY_RANK.items()
    ),
    *(
        define(
            f"aten.upsample_nearest{rank}d.default(x, [{{size}}] * {rank}, *[{{scale}}] * {rank})",
            "size=7|3,scale=none size=10,scale=2.0|2.1",
            f"upsample_nearest{rank}d",
            shape=(2, 3, *[5] * rank),
        )
        for rank in SHAPE_BY_RANK
    ),
    *(
        define(
            f"aten.upsample_{mode}{rank}d.default(x, [{{size}}] * {rank}, ...)",
            "size=7|3|1,align_corners=false|true",
            f"upsample_{mode}{rank}d",
            shape=SHAPE_BY_RANK[rank],
        )
        for mode, rank in UPSAMPLE_RANKS.items()
    ),
    define("aten.max_pool1d_with_indices", "kernel_size=2+ stride=1+,padding=1+", dynamic_count=0),
    define("aten.hardtanh_backward(x, {other}, ...)", "other=t3x4x5,min_val=-0.5,max_val=0.5"),
    *(
        overload(f"aten.bitwise_{name}.Scalar_Tensor(5, x)", form=name, dtypes=("i64", "i32", "u8"))
        for name in ("and", "or", "xor")
    ),
    overload("aten.where.Scalar(x > 0, {a}, {b})", "a=2,b=3|0.5 a=true,b=false", form="where"),
    overload("aten.xlogy.Scalar_Other(x, {other})", "other=2|0.5|0", form="xlogy"),
    overload("aten.masked_fill.Tensor(x, x > 0, {value})", "value=t|i", form="masked_fill"),
    overload("aten.fill.Tensor(x, {value})", "value=t|i", form="fill"),
    overload("aten.clamp_max.default(x, {bound})", "bound=0.5|1", form="clamp_max"),
    overload(
        "aten.embedding_bag.default(x, {indices}, torch.tensor([0, 2]), ...)[0]",
        "shape=3x5,indices=i6,mode=0|1|2",
        form="embedding_bag",
    ),
]

FAMILY = build_family("overloads", _CALLS, position=13)
