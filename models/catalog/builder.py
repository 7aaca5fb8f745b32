"""Construction of a built-in case from its id."""

import hashlib
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from opparity.models.case import Case, Tensors
from opparity.models.case_spec import CaseSpec
from opparity.models.catalog.data import generate_tensor, make_zeros
from opparity.models.catalog.documented import PRECISIONS
from opparity.models.families import build_case_spec
from opparity.models.upcast_reference import run_eager_module


def build_case(case_id: str) -> Case:
    """Build the case for `case_id`. The id seeds the input data, so the result is deterministic."""
    spec = build_case_spec(case_id)
    return _assemble_case(case_id, spec, _generate_inputs(case_id, spec))


def build_shape_only_case(case_id: str) -> Case:
    """Build the case with zero-filled inputs, which use no memory until they are written to."""
    spec = build_case_spec(case_id)
    return _assemble_case(
        case_id, spec, [tuple(map(make_zeros, input_set)) for input_set in spec.input_sets]
    )


def _generate_inputs(case_id: str, spec: CaseSpec) -> list[Tensors]:
    rng = np.random.default_rng(int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:16]))
    return [
        tuple(
            generate_tensor(operand, operand_index, rng)
            for operand_index, operand in enumerate(input_set)
        )
        for input_set in spec.input_sets
    ]


def _assemble_case(case_id: str, spec: CaseSpec, input_sets: list[Tensors]) -> Case:
    if spec.prepare_source is not None:
        input_sets = [evaluate_source(spec.prepare_source)(*input_set) for input_set in input_sets]
    tolerances = PRECISIONS.get(case_id, {})
    return Case(
        case_id,
        evaluate_source(spec.source),
        input_sets[0],
        None,
        spec.raises,
        input_sets[1:],
        **tolerances,
    )


@lru_cache(maxsize=64)
def evaluate_source(source: str) -> Any:
    """Evaluate the `source` expression, with `torch` in scope, and return the resulting op."""
    # The source of a `CaseSpec` or a recorded call contains only torch names and literals.
    return eval(source, {"torch": torch})


def is_valid_call(case_id: str) -> bool:
    """Return whether eager torch accepts the case. A case that expects an error is only built.

    torch rejects a dtype or a size with `RuntimeError`, `ValueError` or `IndexError`.

    Raises:
        TypeError, AttributeError: The family's table has a wrong op name or keyword. If the spec
            sets `may_be_invalid`, these errors make the result False instead.
    """
    spec = build_case_spec(case_id)
    input_sets = _generate_inputs(case_id, spec)
    try:
        with warnings.catch_warnings(action="ignore"):
            case = _assemble_case(case_id, spec, input_sets)
            for input_set in case.input_sets if case.raises is None else ():
                run_eager_module(case.op, input_set)
    except RuntimeError, ValueError, IndexError:
        return False
    except (TypeError, AttributeError) as error:
        if spec.may_be_invalid:
            return False
        error.add_note(f"while listing {case_id}")
        raise
    return True
