"""The `elementwise` family: each op of `elementwise_ops` in every dtype, data set and call form."""

from collections.abc import Iterator
from random import Random
from typing import Any

from opparity.models.case_spec import (
    DTYPES,
    FLOAT_DTYPES,
)
from opparity.models.families.elementwise_forms import MIXED_DTYPES, list_call_forms
from opparity.models.families.elementwise_ops import (
    BINARY,
    DIVISION,
    OPS,
    UNARY,
    WITH_COUNT,
    WITH_MASK,
    WITH_WEIGHT,
    OpSpec,
    Trait,
)
from opparity.models.families.elementwise_specs import OPERAND_KEYS, build_spec
from opparity.models.families.family import Family
from opparity.models.ids import Params, unwrap_singletons

_SHAPE = (16, 16)
# Inputs near 0 and in both tails, where all outputs may be small; and inputs large enough for
# 16-bit floats to have coarse spacing.
_MAGNITUDE_DATA_SETS = ("minute", "-20to-12", "4to9", "-100to100")


def list_candidates(name: str) -> Iterator[Params]:
    """Yield the default call in every dtype and data set, and other call forms in fewer."""
    op = OPS[name]
    yield from map(unwrap_singletons, _list_main_cases(op))
    for dtype in ("f32", "f16"):
        for variant in ({}, *op.options):
            for data in (
                _MAGNITUDE_DATA_SETS if op.operands == UNARY else ("apart", *_MAGNITUDE_DATA_SETS)
            ):
                yield _make_params(op, dtype, {**variant, "data": data})
    for dtype, variant in list_call_forms(op):
        yield _make_params(op, dtype, variant)


def _list_main_cases(op: OpSpec) -> Iterator[Params]:
    for dtype in DTYPES:
        yield from _expand_data_sets(op, dtype, {})
    if op.operands == UNARY:
        yield _make_params(op, "f16", {"data": "every"}, shape=(256, 256))
    for dtype in ("f32", "f16", "i64"):
        for variant in _list_variants(op):
            yield from _expand_data_sets(op, dtype, variant)
    for variant in op.options if op.operands == DIVISION else ():
        yield from _expand_data_sets(op, "i32", variant)
    if Trait.ALIAS not in op.traits:
        yield from _list_form_cases(op)


def _list_variants(op: OpSpec) -> Iterator[Params]:
    """Yield the arguments that may change the op's translation, and so need every data set."""
    yield from op.options
    if Trait.HAS_SPECIAL_ALIAS in op.traits:
        yield {"form": "special"}
    if op.operands in (BINARY, DIVISION, WITH_COUNT) and Trait.ALIAS not in op.traits:
        yield {"second": 3}
        if op.operands != WITH_COUNT:
            yield {"second": -2.5}
            yield {"first": 2.5}
        if op.operator:
            yield {"first": 7, "form": "operator"}


def _list_form_cases(op: OpSpec) -> Iterator[Params]:
    """Yield in-place, `out=`, broadcast, mixed-dtype, 0-D and empty cases on the default data."""
    dtype = "i64" if op.name.startswith(("bitwise", "gcd", "lcm")) else "f32"
    yield _make_params(op, dtype, {}, shape=())
    yield _make_params(op, dtype, {}, shape=(0, 4))
    for inplace_dtype in dict.fromkeys((dtype, "i64")):
        yield _make_params(op, inplace_dtype, {"form": "inplace"})
    yield _make_params(op, dtype, {"form": "out"})
    yield _make_params(op, dtype, {"form": "out", "buffer": (3,)})
    yield _make_params(op, dtype, {"form": "out_input", "buffer": (3,)})
    if len(op.operands) > 1 and op.operands != WITH_WEIGHT:
        operand_key = OPERAND_KEYS[len(op.operands) - 1]
        yield _make_params(op, dtype, {f"{operand_key}_shape": (4, 1, 16)}, shape=(16, 1))
        if op.operands != WITH_MASK:
            for main_dtype, other_dtype in (*MIXED_DTYPES, ("bool", dtype)):
                yield _make_params(op, main_dtype, {f"{operand_key}_dtype": other_dtype})
            yield _make_params(
                op, "f32", {f"{operand_key}_dtype": "f64", f"{operand_key}_shape": ()}
            )


def _expand_data_sets(op: OpSpec, dtype: str, variant: Params) -> Iterator[Params]:
    yield _make_params(op, dtype, variant)
    for data in _list_data_sets(op, dtype, variant):
        yield _make_params(op, dtype, {**variant, "data": data})


def _list_data_sets(op: OpSpec, dtype: str, variant: Params) -> list[str]:
    """Return the data sets other than `ordinary`. None causes signed overflow, undefined in C++."""
    if dtype in FLOAT_DTYPES:
        # torch's polynomials return uninitialized memory for NaN.
        nans = [] if "polynomial" in op.name else ["nans"]
        if nans and op.operands != UNARY:
            nans.append("specials")
        # If the quotient overflows, the remainder is NaN on some processors and correct on others.
        tiny = "small" if op.name in ("remainder", "fmod") else "tiny"
        return [*nans, "infinities", "zeros", tiny, "large", "ties"]
    if dtype == "bool" or (dtype == "u8" and op.name == "lcm"):
        return []
    if dtype == "u8":
        return ["limits"]
    if Trait.OVERFLOWS in op.traits:
        return [] if op.name == "pow" and dtype == "i32" else ["negative"]
    # Dividing the minimum integer by -1 traps in eager torch, but only with rounding_mode="trunc".
    limits = (
        ["limits"] if op.operands == DIVISION and variant.get("rounding_mode") != "trunc" else []
    )
    return ["negative", "past24", *(["past53"] if dtype == "i64" else []), *limits]


def _make_params(
    op: OpSpec, dtype: str, variant: Params, shape: tuple[int, ...] = _SHAPE
) -> Params:
    return {"dtype": dtype, "shape": shape, **op.required_args, **variant}


def draw_params(name: str, rng: Random) -> Params:
    """Draw a random dtype, shape, variant and data set for the op `name`."""
    op = OPS[name]
    dtype = rng.choice(["f32", "f32", "f16", *DTYPES])
    shape = tuple(rng.randint(1, 9) for _ in range(rng.choice([0, 1, 2, 2, 3, 4])))
    variant: dict[str, Any] = dict(rng.choice([{}, {}, *_list_variants(op)]))
    if op.operands in (BINARY, DIVISION) and not variant and rng.random() < 0.4:
        variant["second_shape"] = tuple(rng.choice([1, size]) for size in shape)
    if rng.random() < 0.15:
        variant.setdefault("form", rng.choice(["inplace", "out"]))
    if data := rng.choice([None, None, *_list_data_sets(op, dtype, variant)]):
        variant["data"] = data
    return unwrap_singletons(_make_params(op, dtype, variant, shape))


FAMILY = Family("elementwise", OPS, build_spec, list_candidates, draw_params, position=3)
