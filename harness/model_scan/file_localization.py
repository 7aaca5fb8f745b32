"""Localization of a mismatch in an existing ONNX file, by matching activations by value."""

from contextlib import suppress
from functools import partial
from itertools import islice

import torch

from opparity.compare.intermediates import IntermediateTensors, compute_intermediates
from opparity.compare.rules.base import Array, is_float
from opparity.core.errors import OpparityError
from opparity.core.results import Result
from opparity.model_scan.context import ScanContext
from opparity.model_scan.model_file import ModelFile
from opparity.models.eager_runner import BadCaseError, to_arrays
from opparity.models.tracing.locations import SourceLocation
from opparity.models.tracing.model_under_test import call_model, copy_leaf, iterate_output_tensors
from opparity.models.tracing.module_recorder import INPUTS_BIT, ModuleCall, record_modules

# Limits on the relative RMS error, well above the rounding error that a deep model accumulates.
_LOW_PRECISION_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_DEFAULT_TOLERANCE = 5e-5
_MAX_SUCCESSOR_COUNT = 4
"""The number of tensors after a correct one that are tried as a submodule's corrupted input."""
_MAX_FUSED_OP_COUNT = 80
"""An upper bound on the ops that an optimizer fuses into one, even for a whole attention layer."""

Localization = tuple[SourceLocation | None, str]
"""The location of the mismatch, if it was found, and the evidence for the result's detail."""


def localize_mismatch(context: ScanContext, model_file: ModelFile, failure: Result) -> Localization:
    """Find the first submodule whose eager output matches no tensor that the file computes."""
    call_trees = context.record_input_sets(partial(record_modules, records_intermediates=True))

    def search_call_trees() -> Localization:
        for root in call_trees:
            try:
                feeds = model_file.inputs.build_feeds(root.inputs)
                tensors = compute_intermediates(
                    model_file.stored_model, feeds, failure.runtime, context.task.temp_directory
                )
            except Exception:
                return None, "the file could not be run with its intermediate tensors as outputs"
            matcher = _ActivationMatcher(root, tensors, model_file)
            if matcher.has_unmatched_output(root):
                return (
                    matcher.find_first_divergence().location,
                    "the file's tensors first diverge from eager's at the reported module",
                )
        return None, (
            "with all intermediate tensors exposed, which prevents fusion, every eager output is "
            "close to a tensor in the file: check the dtypes and order of the file's outputs, and "
            "the runtime's optimizer"
        )

    try:
        return context.call_in_fork(search_call_trees, "comparing the file's intermediate tensors")
    except OpparityError as error:
        return None, str(error)


class _ActivationMatcher:
    """A search for the eager activations of one run among the file's intermediate tensors."""

    def __init__(
        self, root: ModuleCall, tensors: IntermediateTensors, model_file: ModelFile
    ) -> None:
        self._root, self._tensors, self._converted_dtype = root, tensors, model_file.converted_dtype
        self._has_blocked_layout = model_file.stored_model.find(b"com.microsoft.nchwc") >= 0

    def find_first_divergence(self) -> ModuleCall:
        """Descend from the root into the first submodule with an unmatched output, at each level.

        An output is also unmatched if an optimizer fused it away, such as a convolution's output
        before its batch norm. That submodule is skipped, because a tensor downstream of it matches.
        """
        current = self._root
        while True:
            used_children = [
                call for call in current.children if call.bit & self._root.dependency_mask
            ]
            diverging = (
                call
                for call in used_children
                if self.has_unmatched_output(call) and not self._is_fused(call)
            )
            if (child := next(diverging, None)) is None:
                return current
            if producer := self._find_corrupted_input_producer(child):
                return producer
            current = child

    def has_unmatched_output(self, call: ModuleCall) -> bool:
        """Return whether an output of `call` matches no tensor in the file.

        Outputs that do not depend on the model's inputs are ignored, as they are constant-folded.
        """
        return not all(self._has_match(x) for x, mask in call.outputs if mask & INPUTS_BIT)

    def _find_corrupted_input_producer(self, call: ModuleCall) -> ModuleCall | None:
        """Return the producer of the input of `call`, if `call` only propagates that input's error.

        The file may contain the correct input and then corrupt it with an extra op. So `call` is
        rerun in eager on the tensors that follow that input. If its outputs then match, the file
        computes `call` correctly.
        """
        input_tensor = next((x for x in call.inputs.tensors if x.is_floating_point()), None)
        producers = [
            other for other in self._root.walk() if any(x is input_tensor for x, _ in other.outputs)
        ]
        if input_tensor is None or input_tensor.dtype is torch.bfloat16 or not producers:
            return None
        (expected,) = to_arrays([input_tensor])
        for successor in self._tensors.find_successors(
            expected, self._get_tolerance(expected), _MAX_SUCCESSOR_COUNT
        ):
            leaves = [
                torch.from_numpy(successor) if x is input_tensor else copy_leaf(x)
                for x in call.inputs.leaves
            ]
            with torch.no_grad(), suppress(Exception):
                outputs = list(
                    iterate_output_tensors(call_model(call.module, call.inputs.with_leaves(leaves)))
                )
                if any(map(_is_informative, outputs)) and all(map(self._has_match, outputs)):
                    # The lowest bit belongs to the first call that returned the tensor.
                    return min(producers, key=lambda producer: producer.bit)
        return None

    def _is_fused(self, call: ModuleCall) -> bool:
        downstream = (
            x for x, mask in self._root.intermediates if mask & call.bit and _is_informative(x)
        )
        return any(map(self._has_match, islice(downstream, _MAX_FUSED_OP_COUNT)))

    def _has_match(self, tensor: torch.Tensor) -> bool:
        try:
            (expected,) = to_arrays([tensor])
        except BadCaseError:
            return True
        return self._tensors.contains(
            expected, self._get_tolerance(expected), self._has_blocked_layout
        )

    def _get_tolerance(self, expected: Array) -> float:
        tolerance = _LOW_PRECISION_TOLERANCES.get(
            self._converted_dtype or expected.dtype.name, _DEFAULT_TOLERANCE
        )
        return tolerance if is_float(expected) else 0


def _is_informative(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a non-constant float tensor.

    A mask, indices or a constant can match even if they were computed from incorrect values.
    """
    return tensor.is_floating_point() and tensor.numel() > 1 and bool(tensor.min() < tensor.max())
