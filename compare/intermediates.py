"""Lookup of eager activations among the intermediate tensors of an ONNX model.

Tensors are matched by value, because exporters and optimizers rename them.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from opparity.compare.rewritten_run import run_rewritten
from opparity.compare.rules.base import Array, is_float, is_identical
from opparity.compare.runtimes.tensor_files import to_output_arrays
from opparity.compare.stored_model import StoredModel, load_with_weights

_CONTAINER_OP_KEYWORDS = ("Sequence", "Optional")
_SUBSAMPLE_SIZE = 4096
"""The approximate number of elements compared first, which rules out most candidates."""


def compute_intermediates(
    model: StoredModel, feeds: Mapping[str, Array], runtime: str, temp_directory: Path
) -> IntermediateTensors:
    """Run `model` with each intermediate tensor as a graph output. Runtime errors propagate."""
    proto = load_with_weights(model)
    output_names = {output.name for output in proto.graph.output}
    for node in proto.graph.node:
        has_tensor_outputs = node.op_type in ("SequenceAt", "ConcatFromSequence") or not any(
            keyword in node.op_type for keyword in _CONTAINER_OP_KEYWORDS
        )
        for name in node.output if has_tensor_outputs else ():
            if name and name not in output_names:
                proto.graph.output.add(name=name)
    (outputs,) = run_rewritten(proto, [feeds], temp_directory, runtime)
    return IntermediateTensors([*feeds.values(), *to_output_arrays(outputs, [])])


class IntermediateTensors:
    """The tensors of one run of a model, in execution order."""

    def __init__(self, tensors: Sequence[Array]) -> None:
        self._tensors = tensors

    def contains(self, expected: Array, tolerance: float, any_order: bool = False) -> bool:
        """Return whether any tensor has the values of `expected`, regardless of shape.

        Args:
            expected: The values to look for.
            tolerance: The maximum relative root-mean-square error.
            any_order: Whether to ignore element order, which a runtime's blocked layout changes.
        """
        if _consume_until_match(self._iterate_candidates(expected), expected, tolerance):
            return True
        sorted_expected = np.sort(expected, axis=None) if any_order else None
        return sorted_expected is not None and any(
            _is_close(np.sort(candidate), sorted_expected, tolerance)
            for candidate in self._iterate_candidates(expected)
        )

    def find_successors(self, expected: Array, tolerance: float, count: int) -> list[Array]:
        """Return the next `count` tensors of the same size after the one that matches `expected`.

        Tensors that also match are skipped. The results have the shape and dtype of `expected`, and
        there are none if no tensor matches.
        """
        candidates = self._iterate_candidates(expected)
        _consume_until_match(candidates, expected, tolerance)
        successors = (x for x in candidates if not _is_close(x, expected.reshape(-1), tolerance))
        return [x.reshape(expected.shape).astype(expected.dtype) for x in islice(successors, count)]

    def _iterate_candidates(self, expected: Array) -> Iterator[Array]:
        for tensor in self._tensors:
            if tensor.size == expected.size and is_float(tensor) == is_float(expected):
                yield tensor.reshape(-1)


def _consume_until_match(candidates: Iterator[Array], expected: Array, tolerance: float) -> bool:
    """Advance `candidates` past the first match of `expected`, and return whether there is one."""
    flat_expected = expected.reshape(-1)
    # An odd stride avoids aligning with the length of an axis.
    stride = max(1, expected.size // _SUBSAMPLE_SIZE) | 1
    return any(
        _is_close(candidate[::stride], flat_expected[::stride], 4 * tolerance)
        and _is_close(candidate, flat_expected, tolerance)
        for candidate in candidates
    )


def _is_close(actual: Array, expected: Array, tolerance: float) -> bool:
    with np.errstate(all="ignore"):
        actual64, expected64 = actual.astype(np.float64), expected.astype(np.float64)
        error = np.linalg.norm(
            np.where(is_identical(actual64, expected64), 0, actual64 - expected64)
        )
        return bool(error <= tolerance * np.linalg.norm(expected64[np.isfinite(expected64)]))
