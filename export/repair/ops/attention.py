"""Repairs of scaled dot-product attention."""

from math import inf
from typing import Any

from opparity.export.repair import export_context
from opparity.export.repair.expression import (
    BOOL,
    FLOAT,
    Expr,
    arange,
    make_vector,
    to_expr,
    upcast_low_precision,
    where,
)
from opparity.export.repair.registry import register_translation
from opparity.export.repair.tensors import repeat_elements
from opparity.export.repair.translation import OpCall

_ATTENTION_OPSET = 23
"""The first opset with an Attention op, which gives zeros for a fully masked row."""


def _compute_scores(call: OpCall, query: Expr, key: Expr) -> Expr:
    """Return the scaled and masked scores, in at least float32."""
    mask, scale, rank = call.arguments["attn_mask"], call.arguments["scale"], len(key.dims)
    query_length, key_length = query.get_size(-2), key.get_size(-2)
    key = upcast_low_precision(_repeat_heads(call, key, query))
    scale = 1 / query.get_size(-1).to(key.dtype).op("Sqrt") if scale is None else scale
    transposed_key = key.op("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = (query.to(key.dtype) * to_expr(scale, key.dtype)).op("MatMul", transposed_key)
    if call.arguments["is_causal"]:
        is_visible = arange(query_length).op("Unsqueeze", [1]) >= arange(key_length)
        scores = where(is_visible, scores, -inf)
    if mask is None:
        return scores
    return where(mask, scores, -inf) if mask.dtype == BOOL else scores + mask.to(scores.dtype)


def _repeat_heads(call: OpCall, x: Expr, query: Expr) -> Expr:
    """Repeat the heads of a key or a value for grouped-query attention."""
    if (
        not call.arguments.get("enable_gqa", "flash" in call.op)
        or x.value.shape[-3] == query.value.shape[-3]
    ):
        return x
    return repeat_elements(x, -3, query.get_size(-3) / x.get_size(-3))


@register_translation(
    "masked-row",
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    is_wrapper=True,
    for_edge_values=True,
)
def translate_masked_row(call: OpCall, query: Expr, key: Expr, *args: Any) -> Any:
    """Set the result to 0 for each query whose mask excludes every key.

    Without this repair:
        For a fully masked row, attention gives the mean of the values or NaN, where torch gives 0.
    """
    mask = call.arguments["attn_mask"]
    has_attention_op = export_context.get_current_opset() >= _ATTENTION_OPSET
    if (
        mask is None
        or (mask.dtype != BOOL and call.finite)
        or (has_attention_op and "flash" not in call.op and _has_default_form(call))
    ):
        return call.translate_default()
    is_visible = mask if mask.dtype == BOOL else ~upcast_low_precision(mask).equals(-inf)
    has_keys = is_visible.to(FLOAT).op("ReduceSum", [-1]) > 0
    result = call.translate_default()
    if "flash" in call.op:
        return [where(has_keys, result[0], 0), result[1]]
    return where(has_keys, result, 0)


def _has_default_form(call: OpCall) -> bool:
    """Return whether the default translation handles the call's ranks, sizes and scale."""
    query, key, value, scale = map(call.arguments.__getitem__, ("query", "key", "value", "scale"))
    has_positive_scale = not isinstance(scale, int | float) or scale > 0
    is_rank_4 = all(len(x.dims) == 4 for x in (query, key, value))
    return is_rank_4 and 0 not in key.dims and has_positive_scale


@register_translation("attention-forms", "scaled_dot_product_attention")
def translate_attention(call: OpCall, query: Expr, key: Expr, value: Expr, *args: Any) -> Any:
    """Compute attention from its definition.

    Without this repair:
        Attention exports only for 4-D operands. A negative `scale` gives NaN, and empty keys give
        an invalid model. From opset 23 on, onnxruntime rejects a mask with one row for all queries.
    """
    if _has_default_form(call):
        mask = call.arguments["attn_mask"]
        has_attention_op = export_context.get_current_opset() >= _ATTENTION_OPSET
        if not (has_attention_op and mask and mask.dims[-2] == 1 != query.dims[-2]):
            return call.translate_default()
        rows = mask.op("Expand", make_vector([query.get_size(-2), key.get_size(-2)]))
        dims = [*mask.dims[:-2], query.dims[-2], key.dims[-2]]
        return call.translate_default(attn_mask=rows.with_dims(dims))
    if key.dims[-2] == 0:  # OpenVINO does not initialize a product over an empty axis.
        zeros = value.op("ReduceSum", [-2])
        if call.arguments["enable_gqa"]:
            zeros = zeros.op("ReduceSum", [-3])
        return zeros.op("Expand", make_vector([query.get_sizes(0, -1), 1]))
    weights = _compute_scores(call, query, key).op("Softmax", axis=-1)
    return weights.op("MatMul", _repeat_heads(call, value, query).to(weights.dtype)).to(query.dtype)


@register_translation("attention-logsumexp", "_scaled_dot_product_flash_attention_for_cpu")
def translate_flash_attention(call: OpCall, query: Expr, key: Expr, *args: Any) -> Any:
    """Compute the second output from the scores. It is 0 for a fully masked row.

    Without this repair:
        The second output of `aten._scaled_dot_product_flash_attention_for_cpu` is a placeholder of
        the wrong shape.
    """
    logsumexp = _compute_scores(call, query, key).op("ReduceLogSumExp", [-1], keepdims=0)
    return [call.translate_default()[0], where(logsumexp > -inf, logsumexp, 0)]
