"""Eager reference runs: independent of the processor, and optionally in higher precision.

This module imports only torch, `torch_compat` and `call_interceptor`, because `explain` copies its
source into reproducer scripts.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from opparity.models.call_interceptor import Function, intercept_calls
from opparity.models.torch_compat import pytree

Tensors = tuple[torch.Tensor, ...]


def run_eager_module(module: Callable[..., Tensors], inputs: Sequence[torch.Tensor]) -> Tensors:
    """Call `module` on copies of `inputs`, with autograd, oneDNN and NNPACK disabled.

    oneDNN and NNPACK select kernels by processor, which changes results such as `gelu(inf)`.
    """
    with (
        torch.no_grad(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        torch.backends.nnpack.flags(enabled=False),
    ):
        return module(*(tensor.clone() for tensor in inputs))


class UpcastReference:
    """A recomputation of a module's outputs in a higher-precision dtype.

    Args:
        make_module: Returns the module in its initial state. It is called for each run.
        inputs: The module's inputs.
        outputs: The module's eager outputs on `inputs`.
    """

    def __init__(
        self, make_module: Callable[[], torch.nn.Module], inputs: Tensors, outputs: Tensors
    ) -> None:
        self._make_module, self._inputs, self._outputs = make_module, inputs, outputs

    def run(self, dtype: torch.dtype) -> Tensors | None:
        """Recompute the outputs in `dtype`, which is float32 or float64.

        Returns:
            The float64 outputs, or the float32 outputs rounded to their original dtypes. None if
            the op depends on its dtype (for example, it reinterprets a float's bits), if `dtype`
            is float32 and there is no 16-bit float tensor, or if the upcast run makes different
            torch calls or passes different non-tensor arguments.
        """
        module = self._make_module()
        tensors = (*self._inputs, *self._outputs, *module.parameters(), *module.buffers())
        has_low_precision = any(x.is_floating_point() and x.itemsize == 2 for x in tensors)
        if dtype is torch.float32 and not has_low_precision:
            return None
        try:
            upcast_outputs = self._run_same_calls(module, dtype)
        except Exception as error:
            if isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error):
                raise MemoryError from error
            return None
        if upcast_outputs is None or dtype is torch.float64:
            return upcast_outputs
        return tuple(x.to(y.dtype) for x, y in zip(upcast_outputs, self._outputs, strict=True))

    @cached_property
    def _original_run(self) -> tuple[Upcaster, Tensors]:
        recorder = Upcaster(torch.float16)  # Records the calls without upcasting.
        return recorder, recorder.run(self._make_module(), self._inputs)

    def _run_same_calls(self, module: torch.nn.Module, dtype: torch.dtype) -> Tensors | None:
        """Return the upcast outputs, or None if the upcast run is not the same computation."""
        (original, recorded_outputs), outputs = self._original_run, self._outputs
        upcaster, default_dtype = Upcaster(dtype), torch.get_default_dtype()
        try:
            torch.set_default_dtype(torch.promote_types(default_dtype, dtype))
            upcast_outputs = upcaster.run(module, self._inputs)
        finally:
            torch.set_default_dtype(default_dtype)
        if upcaster.calls != original.calls:
            # The module branches on a dtype, or takes a constant from it, as with `torch.finfo`.
            upcaster = Upcaster(dtype, reported_dtypes=original.returned_dtypes)
            upcast_outputs = upcaster.run(self._make_module(), self._inputs)
        has_same_shapes = [x.shape for x in upcast_outputs] == [x.shape for x in outputs]
        if upcaster.calls != original.calls or not has_same_shapes:
            return None
        # Reject a large error that the interception itself causes. Under any TorchFunctionMode,
        # `nn.TransformerEncoder` skips its fast path, which returns 0 at padded positions.
        max_error = _compute_max_abs_error(outputs, upcast_outputs)
        is_large_error = max_error > 0.01 * _compute_max_abs_error(
            [x.new_zeros(()) for x in upcast_outputs], upcast_outputs
        )
        return (
            None
            if is_large_error
            and 10 * _compute_max_abs_error(recorded_outputs, upcast_outputs) < max_error
            else upcast_outputs
        )


def _compute_max_abs_error(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> float:
    """Return the maximum absolute error over the floats that are finite in both sequences."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if b.is_floating_point()]
    errors = ((b - a).abs_().nan_to_num_(0, 0, 0) for a, b in pairs if b.numel())
    return max((float(error.max()) for error in errors), default=0.0)


class Upcaster:
    """A call handler that upcasts the lower-precision float operands and results of torch calls.

    Intercepting calls also covers weights that are held in closures. An explicit cast in the op
    still rounds, because it is part of the op's semantics.

    Args:
        dtype: The dtype to compute in.
        reported_dtypes: The dtype to return for a query such as `x.dtype`, keyed by call index.

    Attributes:
        calls: The function and the non-tensor arguments of each call so far.
        returned_dtypes: The actual result of each dtype query, keyed by call index.
    """

    def __init__(
        self, dtype: torch.dtype, reported_dtypes: Mapping[int, torch.dtype] | None = None
    ) -> None:
        self._dtype, self._reported_dtypes = dtype, reported_dtypes or {}
        self.calls: list[tuple[Function, object]] = []
        self.returned_dtypes: dict[int, torch.dtype] = {}
        # Maps id(original) to (original, upcast copy). Keeping the original prevents id reuse.
        self._upcast_cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Tensors:
        """Return the outputs of `module` with each of its calls upcast."""
        with intercept_calls(self._handle_call):
            return run_eager_module(module, inputs)

    def _handle_call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        index = len(self.calls)
        self.calls.append((func, _describe_argument([*args, *kwargs.items()])))
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, partial(self._upcast_tensor, True), (args, kwargs)
        )
        result = func(*args, **kwargs)
        if isinstance(result, torch.dtype):
            self.returned_dtypes[index] = result
            return self._reported_dtypes.get(index, result)
        return pytree.tree_map_only(torch.Tensor, partial(self._upcast_tensor, False), result)

    def _upcast_tensor(self, is_operand: bool, value: torch.Tensor) -> torch.Tensor:
        """Upcast `value`. Operands are cached, so that later calls see in-place writes to them."""
        if not value.is_floating_point() or value.dtype.itemsize >= self._dtype.itemsize:
            return value
        # Parameters are read-only, and caching upcast copies of them would use too much memory.
        if not is_operand or isinstance(value, torch.nn.Parameter):
            return value.to(self._dtype)
        if id(value) not in self._upcast_cache:
            self._upcast_cache[id(value)] = value, value.to(self._dtype)
        return self._upcast_cache[id(value)][1]


def _describe_argument(value: Any) -> object:
    """Return a comparable form of an argument, in which all tensors and float dtypes are equal."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return [_describe_argument(item) for item in value]
    if isinstance(value, torch.Tensor) or callable(value):
        return None
    return float if isinstance(value, torch.dtype) and value.is_floating_point else repr(value)
