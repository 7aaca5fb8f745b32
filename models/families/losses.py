"""The `losses` family: the loss functions of `torch.nn.functional`."""

from functools import partial

from opparity.models.families.table import DataSets, build_family, define_call

define = partial(define_call, shape=(5, 4), dtypes=("f32", "f16", "bf16", "f64"))
PROBABILITY_DATA = DataSets(("0.1to0.9",))

NONE_OR_SUM = "reduction=none|sum"
PAIR = f"target=t5x4 {NONE_OR_SUM} shape=scalar,target=t shape=0x4,target=t0x4,reduction=mean|sum"
CLASSES = (
    f"target=i5 {NONE_OR_SUM} weight=p4,reduction=mean|none|sum ignore_index=1,reduction=mean|none "
    "ignore_index=1,weight=p4 ignore_index=0,target=z5 shape=4,target=i,reduction=mean|none "
    "shape=5x4x3,target=i5x3,reduction=mean|none shape=5x4x3x2,target=i5x3x2,weight=p4 "
    "shape=0x4,target=i0,reduction=mean|sum"
)
SMOOTHING = (
    f"target=i5,label_smoothing=0.2 {NONE_OR_SUM} weight=p4 ignore_index=1,reduction=mean|none "
    "ignore_index=1,weight=p4 label_smoothing=1.0 shape=4,target=i "
    "shape=5x4x3,target=i5x3,weight=p4"
)
PROBABILITIES = (
    f"target=p5x4 {NONE_OR_SUM} weight=p4 label_smoothing=0.2 shape=4,target=p4 "
    "shape=5x4x3,target=p5x4x3,weight=p4,label_smoothing=0.2"
)
SIGNS = "{target}.to(x.dtype) * 2 - 1"

_CALLS = [
    define("F.cross_entropy", CLASSES, dynamic_count=2),
    define("F.cross_entropy", SMOOTHING, form="smoothing"),
    define("F.cross_entropy", PROBABILITIES, form="probabilities"),
    define("F.cross_entropy(x, {target} * 50 - 100)", "target=z5", form="all_ignored"),
    define(
        "F.cross_entropy(x, {target}.neg().clamp(-1, 0) * 100)", "target=u3,shape=3x4", form="pad"
    ),
    define("F.nll_loss", CLASSES, dynamic_count=2),
    define(
        "aten.nll_loss_forward",
        "target=i5,weight=none|p4,reduction=1|0|2,ignore_index=-100|1",
        dtypes=("f32",),
    ),
    define("F.mse_loss", f"{PAIR} target=t4"),
    define("F.l1_loss", f"{PAIR} target=t4"),
    define("F.smooth_l1_loss", f"{PAIR} beta=0.5|0.0"),
    define("F.huber_loss", f"{PAIR} delta=0.5|2.0"),
    define("F.soft_margin_loss", PAIR),
    define("F.poisson_nll_loss", f"{PAIR} full=true"),
    define("F.gaussian_nll_loss", f"target=t5x4,var=p5x4|p5|0.5 {NONE_OR_SUM} full=true"),
    define(
        "F.kl_div",
        f"target=p5x4,reduction=batchmean {NONE_OR_SUM} log_target=true target=p4",
    ),
    define("F.kl_div(x, {target}.relu(), reduction='none')", "target=t5x4", form="zeros"),
    define("F.binary_cross_entropy", f"target=p5x4 {NONE_OR_SUM} weight=p4", data=PROBABILITY_DATA),
    define(
        "F.binary_cross_entropy(x.clamp(0, 1), ...)", "target=p5x4,reduction=none", form="saturated"
    ),
    define(
        "F.binary_cross_entropy_with_logits",
        f"target=p5x4 {NONE_OR_SUM} weight=p4 pos_weight=p4",
        data=DataSets(("normal", "-100to100")),
    ),
    define(f"F.hinge_embedding_loss(x, {SIGNS}, ...)", f"target=b5x4 {NONE_OR_SUM} margin=0.5"),
    define(
        f"F.margin_ranking_loss(x, {{other}}, {SIGNS}, ...)",
        f"other=t5x4,target=b5x4 {NONE_OR_SUM} margin=0.5",
    ),
    define(
        f"F.cosine_embedding_loss(x, {{other}}, {SIGNS}, ...)",
        f"other=t5x4,target=b5 {NONE_OR_SUM} margin=0.5 shape=4,other=t4,target=b",
    ),
    define(
        "F.triplet_margin_loss",
        f"positive=t5x4,negative=t5x4 {NONE_OR_SUM} margin=0.5,p=1.0 swap=true",
    ),
    define(
        "F.multi_margin_loss", f"target=i5 {NONE_OR_SUM} p=2,margin=0.5 weight=p4 shape=4,target=i"
    ),
    define(
        "F.multilabel_margin_loss(x, {target} - 1, ...)", f"target=u3x3,shape=3x3 {NONE_OR_SUM}"
    ),
    define("F.multilabel_soft_margin_loss", f"target=p5x4 {NONE_OR_SUM} weight=p4"),
    define(
        "F.ctc_loss(x.log_softmax(-1), {target} + 1, [6, 5], [2, 1], ...)",
        f"shape=6x2x4,target=i2x2 {NONE_OR_SUM}",
        dtypes=("f32",),
    ),
]

FAMILY = build_family("losses", _CALLS, position=9)
