"""The `products` family: matrix products, distances and convolutions."""

from functools import partial

from opparity.models.families.indexing import DYADIC_DATA
from opparity.models.families.table import Call, DataSets, build_family, define_call

define = partial(define_call, data=DYADIC_DATA)
# With `beta=0`, torch ignores the first input, even if it is not finite.
accumulate = partial(define_call, data=DataSets(("dyadic", "some_inf"), ("dyadic",)))

SCALES = "beta=0|2|0.5 alpha=0|2|0.5 alpha=2,beta=3"
MATMUL = (
    "other=t5x6|t5|t3x5x6|t2x1x5x6|c5x6 shape=5,other=t5|t5x6|t3x5x6 shape=4x5,other=t3x5x6 "
    "shape=0x5|4x5,other=t5x0 shape=4x0|3x4x0,other=t0x6"
)
DISTANCES = "p=2.0|1.0|0.0|0.5|3.0|inf"
EINSUM = {
    "product": ("bij,bjk->bik", "other=t3x5x6|t1x5x6"),
    "implicit": ("bij,kj", "other=t6x5"),
    "ellipsis": ("...ij,...jk->...ik", "other=t3x5x6|t5x6|t2x1x5x6"),
    "summed_ellipsis": ("...j,...j->j", "other=t3x4x5|t4x5"),
    "uppercase": ("Bij, BjK -> KBi", "other=t3x5x6"),
    "broadcast": ("bij,bij->bi", "other=t3x4x5|t3x4x1"),
    "outer": ("i,j->ij", "shape=4,other=t5|t0"),
    "diagonal": ("bii,b->bi", "shape=3x4x4,other=t3"),
    "factor": ("bij,->", "other=t"),
}
"""The equation and the options of each form."""


def _define_convolutions(rank: int) -> list[Call]:
    """Return the entries of the plain and the transposed convolution over `rank` axes."""
    kernel, shape = "x".join("323"[:rank]), (2, 4, *(7, 8, 9)[:rank])
    spatial, ones = "x".join(map(str, shape[2:])), "x".join("1" * rank)
    shared = (
        f"bias=t6|c6 stride=2|2+|{'+'.join('213'[:rank])} padding=1|1+|{'+'.join('102'[:rank])} "
        f"dilation=2|2+ stride=2,padding=2,dilation=2 shape=4x{spatial}|0x4x{spatial} "
        f"shape=4x{spatial},bias=t6"
    )
    plain = (
        f"weight=t6x4x{kernel}|c6x4x{kernel}|t6x4x{ones} {shared} padding=same|valid "
        f"padding=same,dilation=2 weight=t6x2x{kernel},groups=2 weight=t8x1x{kernel},groups=4"
    )
    transposed = (
        f"weight=t4x6x{kernel}|c4x6x{kernel} {shared} stride=2|2+,output_padding=1|1+ "
        f"stride=1|2,dilation=3,output_padding=1|2 stride=2,dilation=3,output_padding=2,bias=t6,"
        f"padding=1|3 weight=t4x3x{kernel},groups=2 weight=t4x3x{kernel},groups=2,bias=t6 padding=3"
    )
    convolve = partial(define, shape=shape, static_axes=(1,))
    return [
        convolve(f"F.conv{rank}d", plain, dynamic_count=6),
        convolve(
            f"nn.Conv{rank}d(4, 6, 3, ...).seeded()",
            "padding=1|same,padding_mode=zeros|reflect|replicate|circular bias=false groups=2",
            f"conv{rank}d",
            form="layer",
            dtypes=("f32",),
        ),
        convolve(
            f"F.conv{rank}d(z, torch.complex({{real}}, {{imag}}), ...)",
            f"real=t6x4x{kernel},imag=t6x4x{kernel} stride=2,padding=1",
            form="complex",
            dtypes=("f32",),
        ),
        convolve(f"F.conv_transpose{rank}d", transposed, dynamic_count=5),
    ]


_CALLS = [
    define("torch.matmul", MATMUL, dynamic_count=5),
    define("torch.matmul(z, z.mT)", "- shape=4x5", form="complex", dtypes=("f32",)),
    define("torch.mm", "shape=4x5,mat2=t5x6|c5x6|t5x0 shape=4x0,mat2=t0x6"),
    define("torch.bmm", "mat2=t3x5x6|t3x5x0 shape=3x4x0,mat2=t3x0x6 shape=0x4x5,mat2=t0x5x6"),
    define("torch.mv", "shape=4x5,vec=t5 shape=0x5 shape=4x0,vec=t0"),
    define("torch.dot(x, {other})", "shape=5,other=t5 shape=0,other=t0"),
    define("torch.vdot", "shape=5,other=t5"),
    define("torch.inner", "other=t6x5|t5|t"),
    define("torch.outer", "shape=4,vec2=t5|t0|i5"),
    define("torch.kron", "shape=2x3,other=t4x5|t2|t"),
    define("torch.tensordot(x, {other}, ...)", "other=t4x5x6,dims=2|0 other=t5x2,dims=1"),
    define("torch.linalg.vecdot(x, {other}, ...)", "other=t3x4x5|t5 dim=0"),
    define("torch.linalg.multi_dot([x, {a}, {b}])", "shape=4x5,a=t5x6,b=t6x2|t6"),
    define("torch.linalg.matrix_power", "shape=3x3,n=2|0|1|3 shape=2x3x3"),
    accumulate("torch.addmm", f"shape=4x6,mat1=t4x5,mat2=t5x6 {SCALES} shape=6|scalar|4x1"),
    define(
        "torch.addmm", "shape=4x6,mat1=t4x0,mat2=t0x6 beta=2 shape=0x6,mat1=t0x0", form="no_terms"
    ),
    accumulate("torch.addmv", f"shape=4,mat=t4x5,vec=t5 {SCALES} shape=scalar|1"),
    accumulate("torch.addr", f"shape=4x5,vec1=t4,vec2=t5 {SCALES} shape=scalar|5"),
    accumulate("torch.addbmm", f"shape=4x6,batch1=t3x4x5,batch2=t3x5x6 {SCALES} shape=6|scalar"),
    accumulate("torch.baddbmm", f"shape=3x4x6,batch1=t3x4x5,batch2=t3x5x6 {SCALES} shape=6|scalar"),
    define(
        "F.linear",
        "weight=t6x5|c6x5|t5 bias=t6|c6|t|t1|t4x6 shape=4x5|5|0x5|2x3x4x5,bias=t6|none "
        "shape=4x5|5,weight=t5,bias=t|none shape=4x0,weight=t6x0,bias=t6",
        dynamic_count=4,
    ),
    define(
        "nn.Linear(5, 6, ...).seeded()", "- bias=false", "linear", form="layer", dtypes=("f32",)
    ),
    define(
        "F.bilinear(x, {other}, ...)",
        "other=t3x4x2,weight=t6x5x2 bias=t6 shape=5,other=t2 shape=0x5,other=t0x2",
    ),
    define(
        "aten._grouped_mm(x, {other}, ...)", "shape=2x8x16,other=t2x16x8", dtypes=("f32", "bf16")
    ),
    define(
        "aten._grouped_mm(x, {other}, torch.tensor({offsets}, dtype=torch.int32))",
        "shape=8x16,other=t2x16x8,offsets=3+8|0+8",
        form="offsets",
        dtypes=("f32", "bf16"),
    ),
    *(
        define(
            f"torch.einsum({equation!r}, x, {{other}})",
            options,
            form=None if form == "product" else form,
        )
        for form, (equation, options) in EINSUM.items()
    ),
    define("torch.einsum('bij->jb', x)", form="unary"),
    define("torch.einsum('bij,bjk,k->bi', x, {a}, {b})", "a=t3x5x6,b=t6", form="ternary"),
    define(
        "torch.cross",
        "shape=4x3,other=t4x3 dim=1|-1 shape=3x3,other=t3x3,dim=none|0|1 other=t1x3",
        static_axes=(1,),
    ),
    define(
        "torch.linalg.cross",
        "shape=4x3,other=t4x3|t1x3 shape=3x4,other=t3x4,dim=0|-2",
        op="linalg_cross",
        static_axes=(1,),
    ),
    define(
        "torch.det", "shape=2x3x3|3x3|1x1|0x0|0x3x3", static_axes=(-1, -2), dtypes=("f32", "f64")
    ),
    define("torch.linalg.det", "shape=2x3x3|3x3", op="linalg_det", static_axes=(-1, -2)),
    define("aten._linalg_det(x)[0]", "shape=3x3", dtypes=("f32",), dynamic_count=0),
    define("torch.logdet(x + 4 * torch.eye(3))", "shape=2x3x3|3x3", dtypes=("f32",)),
    define(
        "torch.cdist(x, {other}, ...)",
        f"other=t3x6x5,{DISTANCES} other=t6x5|t2x1x6x5|t3x0x5 shape=30x5,other=t28x5 "
        "shape=4x0,other=t6x0 compute_mode=use_mm_for_euclid_dist|donot_use_mm_for_euclid_dist",
    ),
    define("F.pdist", f"shape=4x5,{DISTANCES} shape=1x5"),
    define("torch.dist", f"other=t3x4x5,{DISTANCES} other=t5"),
    define(
        "F.pairwise_distance(x, {other}, ...)", f"other=t3x4x5,{DISTANCES} keepdim=true eps=0.5"
    ),
    define("F.cosine_similarity(x, {other}, ...)", "other=t3x4x5|t4x1 dim=0|-1 eps=2.0"),
    define("torch.renorm", "p=2|1|inf,dim=0|-1,maxnorm=2.5"),
    define("torch.linalg.matrix_norm", "- ord=1|-1|inf|-inf dim=0+2,keepdim=true"),
    define("torch.cov", "shape=3x5|5 correction=0"),
    define("torch.trapezoid", "- dx=0.5 dim=0"),
    *(call for rank in (1, 2, 3) for call in _define_convolutions(rank)),
    define(
        "aten.convolution(x, {weight}, {bias}, {stride}, [1], [1], {transposed}, [0], 1)",
        "shape=2x4x7x8,weight=t4x4x3x2,bias=t4|none,stride=2+|2+1,transposed=false|true",
        static_axes=(1,),
    ),
]

FAMILY = build_family("products", _CALLS, position=11)
