"""A wrapper that exposes the results of selected calls as model outputs, for export."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opparity.models.call_interceptor import Function
from opparity.models.tracing.call_ids import get_canonical_op_name
from opparity.models.tracing.dependencies import get_result_tensors
from opparity.models.tracing.input_set import InputSet
from opparity.models.tracing.locations import get_caller_line
from opparity.models.tracing.model_under_test import call_model

CallKey = tuple[Hashable, int]
"""A call signature that is equal in eager mode and during export, and its occurrence number."""

CALL_NOT_MADE = "the model does not make the probed call"


class CallKeyGenerator:
    """A counter that assigns a `CallKey` to each call of one run."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def assign_key(
        self,
        func: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        results: Sequence[torch.Tensor],
    ) -> CallKey:
        """Count a call that has just computed `results`, and return its key."""
        signature = (
            get_canonical_op_name(func),
            get_caller_line()[0],
            len(args),
            *kwargs,
            results[0].dtype,
        )
        self._counts[signature] += 1
        return signature, self._counts[signature]


class CallProbe(torch.nn.Module):
    """A module that runs `model` and returns the results of the calls identified by `keys`."""

    def __init__(self, model: torch.nn.Module, keys: Collection[CallKey]) -> None:
        super().__init__()
        self.model, self._keys = model, frozenset(keys)

    def forward(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Run the model, and return the results of the selected calls.

        Raises:
            LookupError: The model made none of those calls, for example because it branches on
                `torch.compiler.is_exporting()`.
        """
        mode = _CaptureMode(self._keys)
        with mode:
            call_model(self.model, InputSet(args, kwargs))
        if not mode.captured:
            raise LookupError(CALL_NOT_MADE)
        return mode.captured


class _CaptureMode(TorchFunctionMode):
    def __init__(self, keys: Collection[CallKey]) -> None:
        super().__init__()
        self._selected_keys, self._key_generator = keys, CallKeyGenerator()
        self.captured: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():  # Dynamo is tracing a control-flow op's branch.
            return result
        results = get_result_tensors(func, args, result)
        if (
            results
            and self._key_generator.assign_key(func, args, kwargs or {}, results)
            in self._selected_keys
        ):
            # Clone, because a later op may modify the results in place, and because the exporter
            # translates an op differently if its result is a graph output.
            self.captured += [tensor.clone() for tensor in results]
        return result
