"""The `chains` family: short op sequences that target graph rewrites in onnxscript and onnxruntime.

Each rewrite has chains that trigger it, and chains at the boundary of its preconditions.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from random import Random

from opparity.models.case_spec import (
    FLOAT_DTYPES,
    CaseSpec,
    Operand,
    get_shapes,
    make_larger_shapes,
)
from opparity.models.families.chain_steps import OUT, format_chain_source
from opparity.models.families.family import Family
from opparity.models.ids import Params, unwrap_singletons

_SHAPE = (2, 3, 6, 8)
_VALID_KEYS = {"dtype", "shape", "also", "steps", "data"}
_FLOAT_DATA_SETS = ("nans", "infinities", "zeros", "minute", "-100to100")


def _combine_steps(*choices: str) -> list[str]:
    """Return the Cartesian product of `choices` as chains. Each is a space-separated step list."""
    return ["+".join(steps) for steps in product(*map(str.split, choices))]


_CLIP_STEPS = (
    "relu relu6 clamp_-5_-2 clamp_1_4 clamp_2_-1 clamp_none_-1 clamp_1_none hardtanh_-1.0_1.0"
)
_MIN_MAX_STEPS = "maximum_t1 minimum_t-1 minimum_t2 maximum_v-2 minimum_w-1 maximum_w1 maximum_c0"
_NEAR_ONE = "1 1.0 1.000005 0.999995 1.0001 t1 t1.000005 v1.000005 w1"
_NEAR_ZERO = "0 0.0 1e-08 -1e-09 1e-07 t0 t1e-08 v1e-08 w0"
_CAST_STEPS = "f16 bf16 f64 i32 u8 bool"
_POOL_STEPS = (
    "maxpool_2_0_0 maxpool_3_1_1 avgpool_2_0_0 avgpool_3_1_1 innerpool_3_1_0 innerpool_3_0_1"
)


def _expand_step(step: str, arguments: str) -> str:
    """Return a space-separated list of `step` with each of the space-separated `arguments`."""
    return " ".join(f"{step}_{argument}" for argument in arguments.split())


CHAINS_BY_REWRITE = {
    # onnxscript fuses Relu and Clip in any order, and onnxruntime Relu before Clip.
    "bounds": _combine_steps(_CLIP_STEPS, _CLIP_STEPS)
    + _combine_steps("clamp_-5_-2 relu", OUT, "relu clamp_1_4"),
    # onnxscript fuses two Min or Max nodes with constant operands into one Min, Max or Clip.
    "extremes": _combine_steps(_MIN_MAX_STEPS, _MIN_MAX_STEPS)
    + _combine_steps("clamp_1_none relu", "minimum_w-1 minimum_t-1 maximum_tnan")
    + _combine_steps("maximum_t1 minimum_tnan", f"{OUT} abs", "minimum_t2"),
    # Both optimizers remove `y * 1` and `y + 0`. The later steps amplify a small error.
    "neutral constants": _combine_steps(
        f"{_expand_step('mul', _NEAR_ONE)} {_expand_step('div', _NEAR_ONE)}",
        "sub_x",
        "mul_1000000.0",
    )
    + _combine_steps("rmul_1.000005 rmul_t1.000005", "sub_x", "mul_1000000.0")
    + _combine_steps(
        "abs",
        f"{_expand_step('add', _NEAR_ZERO)} {_expand_step('sub', _NEAR_ZERO)} radd_t1e-08",
        "rdiv_x",
    )
    + _combine_steps("rsub_0 rdiv_1 mul_0 pow_1 pow_0 mul_1 add_0", "reciprocal", f"sign {OUT}"),
    # onnxruntime turns (1 / y) * x into x / y.
    "reciprocals": _combine_steps(
        "rdiv_1 rdiv_t1 rdiv_w1 rdiv_t1.000005 reciprocal", "mul_x rmul_x mul_c2"
    )
    + _combine_steps("rdiv_t1", OUT, "mul_x"),
    # Both optimizers remove no-op casts, and merge casts that they assume to be lossless.
    "casts": _combine_steps(_CAST_STEPS, "f32 f16 i64")
    + _combine_steps("f16 bf16 i32", "f32", "sub_x f16")
    + _combine_steps("f16", "sigmoid mul_x sqrt", "f32")
    + _combine_steps("f16", OUT, "f32")
    + _combine_steps("f32", "f32 relu"),
    # onnxruntime fuses zero padding into the following pool, even across a cast.
    "padding": _combine_steps(
        "pad_1_1_0 pad_0_1_0 pad_3_3_0 pad_1_1_-inf pad_1_1_2 pad_-1_1_0 reflect_1", _POOL_STEPS
    )
    + _combine_steps("pad_1_1_0", f"f16 f64 {OUT} relu", "maxpool_2_0_0 innerpool_3_1_0")
    + _combine_steps("pad_1_1_0 pad_1_0_2", "pad_1_1_0 pad_-1_-1_0 globalpool"),
    # onnxruntime runs pools, and the ops between them, in a blocked memory layout.
    "pools": _combine_steps(
        "maxpool_3_1_1 avgpool_3_1_1", "relu add_c1 mul_w2 sigmoid", "maxpool_2_0_0 globalpool"
    )
    + _combine_steps(_POOL_STEPS, "innerpool_3_1_0"),
    # onnxruntime swaps the branches of a Where to remove a Not.
    "conditions": _combine_steps("gt_0", "not", "where_x_0 where_1_2.5 where_w1_x")
    + _combine_steps("gt_0", f"not+{OUT}", "where_x_0"),
    # Both optimizers fold constants, and remove an Abs of sizes, an Expand or a Dropout.
    "folding": _combine_steps(
        "fill_2.7 fill_-1 fill_300 fill_1e-08", "i32 f16 bool reciprocal rsqrt", "mul_x"
    )
    + _combine_steps("expand_1 expand_2 dropout", "add_x mul_c2 dropout")
    + _combine_steps("neg exp square sqrt", "neg log sqrt square abs"),
    # onnxruntime fuses these into Gelu, FastGelu, QuickGelu and their variants with a bias.
    "activations": _combine_steps(
        "mul_2 add_r0",
        "erfgelu_0.5_1.4142135623730951 erfgelu_0.5_1.4142 erfgelu_0.5_1.41 "
        "erfgelu_0.501_1.4142135 erfgelu_w0.5_1.4142135 "
        "tanhgelu_0.7978845608_0.044715 tanhgelu_0.7978_0.0447 "
        "tanhgelu_0.8_0.044715 quickgelu_1.702 quickgelu_1 quickgelu_-1.5 quickgelu_w1.702 "
        "quickgelu_c1 handswish_3_6 handswish_3.0002_6 handswish_3_6.5 handmish gelu softmax",
    )
    + _combine_steps("sigmoid hardsigmoid", f"mul_x {OUT}+mul_x"),
    # onnxruntime fuses these into LayerNormalization and its simplified and skip variants.
    "norms": _combine_steps(
        "mul_2 add_x",
        "layernorm_2_-1_1e-05 layernorm_2_-1_1e-12 layernorm_2_-1_0.5 layernorm_4_-1_1e-05 "
        "layernorm_2_-2_1e-05 layernorm_2_-1_c0.5 rmsnorm_2_-1_1e-06 rmsnorm_4_-1_1e-06 "
        "rmsnorm_2_1_1e-06 rmsnorm_2_-1_r0.5",
        "mul_r1 mul_r1+add_r0 mul_c1",
    )
    + _combine_steps("relu", "l2norm_1e-08 l2norm_t1e-08 l2norm_1e-12 l2norm_1e-06"),
}
"""The chains, keyed by the kind of rewrite that they target."""

_CONV_STEPS = "conv_1_0_1_none conv_2_1_1_k1 conv_1_1_3_k1 deconv_2_1_1_k1 deconv_1_0_3_none"
_BATCH_NORM_STEPS = "batchnorm_k1_k-1_1e-05 batchnorm_none_none_0.5"
_GEMM_STEPS = "linear_none linear_k1 addmm_k1_1_1 addmm_k1_2_1 addmm_t1_1_0.5 addmm_k1_0_1 matmul_3"
_SLICE_STEPS = (
    "slice_3_0_8_1 slice_3_0_99_2 slice_3_1_8_1 slice_3_0_7_1 slice_-1_-8_none_1 slice_2_0_-1_1 "
    "slice_1_0_3_3 slice_0_1_1_1"
)
_RESHAPE_STEPS = "reshape2_6_-1 reshape3_-1_8_6 reshape4_3_2_8_6 flatten_1_2 flatten_0_-1"

STRUCTURAL_CHAINS = {
    # Both optimizers fold a batch norm, a scale or a shift into the weights before it.
    "convolution and batch norm": _combine_steps(_CONV_STEPS, _BATCH_NORM_STEPS, "relu abs")
    + _combine_steps(_CONV_STEPS, OUT, _BATCH_NORM_STEPS)
    + _combine_steps(_BATCH_NORM_STEPS, _CONV_STEPS)
    + _combine_steps(_CONV_STEPS, "mul_c2 add_c1 mul_r1 add_r0 mul_w2 add_t1 relu6 hardswish")
    + _combine_steps("conv_1_1_1_k1", _BATCH_NORM_STEPS, "add_x conv_1_1_1_k1+batchnorm_k2_k0_0.1"),
    "product and batch norm": _combine_steps("flatten_0_2", _GEMM_STEPS, _BATCH_NORM_STEPS)
    + _combine_steps("flatten_0_2", _GEMM_STEPS, f"add_k1 add_t1 add_w1 mul_2 relu {OUT}+add_k1")
    + _combine_steps("flatten_2_3", "linear_k1 matmul_3", _BATCH_NORM_STEPS),
    # Both optimizers move zero padding into a convolution.
    "padding and convolution": _combine_steps(
        "pad_1_1_0 pad_0_2_0 pad_1_1_2 pad_-1_1_0 reflect_1 padaxis_0_1_0 padaxis_1_1_-1 "
        f"padaxis_2_2_0 pad_1_1_0+{OUT}",
        f"{_CONV_STEPS} sameconv_2 sameconv_3",
    ),
    # A rewrite of one branch must not change the constants of the other.
    "shared constants": _combine_steps(
        "twinconv twinlinear twinreshape_4_2 twinreshape_2_3 twinrepeat_4", "relu abs"
    ),
    # A 16-bit quotient is rounded before it is truncated.
    "rounded quotients": _combine_steps(
        "f16+mul_100", "truncdiv_t0.3 truncdiv_0.3 floordiv_t0.3 div_t0.3+floor"
    ),
    # A bound that is a tensor, or absent, is an optional input of Clip.
    "one-sided bounds": _combine_steps(
        "clampmin_0.5 clampmax_0.5 clampmin_t0.5 clamp_t0.5_none clamp_none_t0.5",
        "relu clampmin_0.75 clampmax_0.25",
    )
    + _combine_steps("relu", "clampmin_0.5 clampmax_0.5 clamp_t0.5_none")
    # The result of one fusion is the input of the next.
    + _combine_steps(
        "relu clamp_0.25_none", "clamp_0.5_none clamp_none_0.75", "relu clamp_0.6_none"
    ),
    # onnxscript removes a bias of zeros.
    "zero bias": _combine_steps("conv_1_1_1_f0 conv_1_1_1_f1e-09 deconv_2_0_3_f0", "mul_1000000.0")
    + _combine_steps("flatten_0_2", "linear_f0 linear_f1e-09 addmm_t0_1_2", "reciprocal abs"),
    # onnxscript removes the reshapes around a product. onnxruntime fuses transposes and scales.
    "reshapes around a product": _combine_steps(
        "bmm_6_6_8 bmm_24_3_4", "reshape4_2_3_6_6 reshape4_3_2_6_6 reshape2_-1_6"
    )
    + _combine_steps(
        "reshape2_36_8 reshape3_6_6_8 reshape3_4_9_8 reshape3_6_8_6",
        "matmul_8 matmul_6 rmatmul_6",
        "restore reshape2_-1_8",
    )
    + _combine_steps(
        "transpose_2_3 transpose_0_1 transpose_1_3 permute_1_2_0_3 mul_0.5 div_t4 mul_r1",
        "matmul_4 rmatmul_4 gram",
        "mul_2 transpose_-1_-2",
    ),
    # Both optimizers merge consecutive reshapes, transposes and axis insertions.
    "views": _combine_steps(_RESHAPE_STEPS, "restore reshape2_-1_4 unsqueeze_-1+squeeze_-1")
    + _combine_steps("slice_0_0_0_1", "reshape2_0_4 reshape3_3_0_2", "reshape2_5_0 flatten_0_1")
    + _combine_steps(
        "permute_0_2_3_1 transpose_1_-1",
        f"permute_0_3_1_2 permute_0_2_3_1 {OUT}+transpose_1_3 softmax+permute_0_3_1_2 "
        "sum_1_0 sum_-1_1 pad_1_2_0 slice_1_1_3_1 unsqueeze_1 add_w1",
    )
    + _combine_steps("unsqueeze_0 unsqueeze_2 unsqueeze_-1", "unsqueeze_0 unsqueeze_3 unsqueeze_-2")
    + _combine_steps("sum_1_1 slice_1_0_1_1", "squeeze_1", "flatten_0_-1 unsqueeze_1 expand_2"),
    # onnxscript removes a slice of a whole axis, and turns two slices into a Split.
    "slices": _combine_steps(_SLICE_STEPS, _SLICE_STEPS)
    + _combine_steps("abs slice_3_0_7_1", "swap_4_4 swap_3_3 swap_4_3 swap_3_4 swap_0_0")
    + _combine_steps("split_4_3 split_3_-1 split_9_2 unbind_1_1 unbind_0_-1", "abs cat_0")
    + _combine_steps("slice_0_0_0_1 slice_0_0_1_1", "cat_0", "abs slice_0_0_2_1"),
    # onnxscript replaces a scatter that covers every row with its updates.
    "scatters": _combine_steps(
        "mul_2 transpose_0_1+mul_2+transpose_0_1",
        "putrows_x_0 putrows_x_1 putrows_t1_0 putreversed_x_0 putreversed_x_1 putfirst_x_0 "
        "putslice_0_0_2_1 putslice_0_0_1_1 putslice_3_0_8_2 putslice_2_0_99_1 putslice_1_-2_none_1",
    ),
}
"""More chains, which depend on their input's shape and so are not drawn at random."""

_INTEGER_REWRITES = ("bounds", "casts")
_RANDOM_STEPS = sorted(
    {step for chains in CHAINS_BY_REWRITE.values() for chain in chains for step in chain.split("+")}
    # A cast of a negative number or NaN to an integer is undefined, and a discontinuous or
    # amplifying step would turn the rounding error of earlier steps into a mismatch.
    - {OUT, "u8", "i32", "i64", "bool", "sign", "gt_0", "sub_x", "mul_1000000.0"}
)


def build_spec(op: str, params: Params) -> CaseSpec:
    """Return the spec of the chain in `params["steps"]`. `chain_steps` defines the syntax."""
    if unknown_keys := params.keys() - _VALID_KEYS:
        raise ValueError(f"unknown parameters for chain: {', '.join(sorted(unknown_keys))}")
    steps = _get_steps(params)
    # uint8 cannot represent negative values.
    data = params.get("data", "0to9" if "u8" in steps else "ordinary")
    input_sets = tuple((Operand(shape, params["dtype"], data),) for shape in get_shapes(params))
    return CaseSpec(format_chain_source(steps), input_sets, may_be_invalid=True)


def _get_steps(params: Params) -> list[str]:
    return params["steps"] if isinstance(params["steps"], list) else [params["steps"]]


def _make_params(dtype: str, steps: Sequence[str], **extra_params: object) -> Params:
    return unwrap_singletons(
        {"dtype": dtype, "shape": _SHAPE, **extra_params, "steps": list(steps)}
    )


def _list_data_sets(dtype: str, steps: Sequence[str]) -> Sequence[str]:
    """Return the additional data sets, avoiding undefined casts of NaN or out-of-range values."""
    if "u8" in steps:
        return ()
    if dtype not in FLOAT_DTYPES:
        return ("negative",)
    return ("zeros", "ties") if {"i32", "i64"} & set(steps) else _FLOAT_DATA_SETS


def list_candidates(op: str) -> Iterator[Params]:
    """Yield every chain in float32, and a subset in other dtypes or with dynamic shapes."""
    for rewrite, chains in CHAINS_BY_REWRITE.items():
        for index, steps in enumerate(chain.split("+") for chain in chains):
            dtypes = ["f32", "f16"] if index % 4 == 0 else ["f32"]
            if rewrite in _INTEGER_REWRITES and index % 3 == 0:
                dtypes.append("i32")
            for dtype in dtypes:
                yield _make_params(dtype, steps)
                for data in _list_data_sets(dtype, steps):
                    yield {**_make_params(dtype, steps), "data": data}
            if index % 16 == 0:
                yield _make_params("f32", steps, also=make_larger_shapes(_SHAPE))
    for chains in STRUCTURAL_CHAINS.values():
        for index, steps in enumerate(chain.split("+") for chain in chains):
            for dtype in ("f32", "f16") if index % 5 == 0 else ("f32",):
                yield {**_make_params(dtype, steps), "data": "dyadic"}
            step_names = {step.partition("_")[0] for step in steps}
            if index % 4 == 0 and "rmatmul" not in step_names:
                # The shape of a weight is static, and follows one of the input's axes.
                has_weight = step_names & {"matmul", "linear", "addmm", "twinlinear"}
                also = make_larger_shapes(_SHAPE, (1, 2, 3) if has_weight else (1,))
                yield {**_make_params("f32", steps, also=also), "data": "dyadic"}


def draw_params(op: str, rng: Random) -> Params:
    """Draw two to four steps, mostly for one kind of rewrite, as rewrites match adjacent nodes."""
    related_steps = {
        step for chain in rng.choice(list(CHAINS_BY_REWRITE.values())) for step in chain.split("+")
    }
    step_pools = [sorted(related_steps.intersection(_RANDOM_STEPS)), _RANDOM_STEPS]
    steps = [rng.choice(rng.choices(step_pools, (4, 1))[0]) for _ in range(rng.randint(2, 4))]
    if rng.random() < 0.15:
        steps.insert(rng.randint(1, len(steps) - 1), OUT)
    dtype = rng.choice(["f32", "f32", "f32", "f16"])
    shape = (rng.randint(1, 2), 3, rng.randint(4, 9), rng.randint(4, 9))
    return {
        **_make_params(dtype, steps),
        "shape": shape,
        "data": rng.choice(["ordinary", "zeros", "ties"]),
    }


def simplify_params(params: Params) -> Iterator[Params]:
    """Yield the parameters of each chain that results from removing one step."""
    steps = _get_steps(params)
    for index in range(len(steps) if len(steps) > 1 else 0):
        yield unwrap_singletons({**params, "steps": steps[:index] + steps[index + 1 :]})


FAMILY = Family(
    "chains",
    ["chain"],
    build_spec,
    list_candidates,
    draw_params,
    4,
    random_weight=2,
    simplify_params=simplify_params,
)
