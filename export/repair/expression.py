"""Typed ONNX values with Python operators, so that a repair can be written as a formula.

Nodes are emitted at opset 18, from which the exporter converts. A Python number is converted
directly to the dtype of the other operand, with no intermediate rounding. Integer arithmetic on
static sizes is constant-folded and emits no nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
from numpy.typing import NDArray
from onnx.reference.ops import load_op

# Typed as Any because onnxscript's annotations describe scripted functions, and repairs are traced.
opset18: Any = onnxscript.opset18

BOOL = ir.DataType.BOOL
UINT8 = ir.DataType.UINT8
INT8 = ir.DataType.INT8
INT16 = ir.DataType.INT16
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
FLOAT16 = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
FLOAT = ir.DataType.FLOAT
DOUBLE = ir.DataType.DOUBLE

_MAX_FOLDED_ELEMENTS = 2**14
_COMPARISON_OPS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}

_INDEX_OPS = {"ArgMax", "ArgMin"}


def _make_operator(op_type: str, is_reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    def apply_op(self: Expr, other: Any) -> Expr:
        return self.coerce(other).op(op_type, self) if is_reflected else self.op(op_type, other)

    return apply_op


@dataclass(frozen=True, eq=False)
class Expr:
    """A value in the graph under construction, with its dtype."""

    value: Any
    """A node output, or a NumPy array for a constant."""
    dtype: ir.DataType

    __add__, __radd__ = _make_operator("Add"), _make_operator("Add", True)
    __sub__, __rsub__ = _make_operator("Sub"), _make_operator("Sub", True)
    __mul__, __rmul__ = _make_operator("Mul"), _make_operator("Mul", True)
    # For integers, the quotient is truncated and the remainder has the divisor's sign.
    __truediv__, __rtruediv__ = _make_operator("Div"), _make_operator("Div", True)
    __mod__ = _make_operator("Mod")
    __lt__, __le__ = _make_operator("Less"), _make_operator("LessOrEqual")
    __gt__, __ge__ = _make_operator("Greater"), _make_operator("GreaterOrEqual")
    __and__, __or__, __xor__ = _make_operator("And"), _make_operator("Or"), _make_operator("Xor")
    equals, max, min = _make_operator("Equal"), _make_operator("Max"), _make_operator("Min")

    def __neg__(self) -> Expr:
        return self.op("Neg")

    def __abs__(self) -> Expr:
        return self.op("Abs")

    def __invert__(self) -> Expr:
        return self.op("Not")

    def op(self, op_type: str, *others: Any, **attributes: Any) -> Expr:
        """Apply the ONNX op `op_type` to this value and `others`.

        A list in `others` becomes an int64 vector, as for axes. If all inputs are non-float
        constants and the result is small, it is folded to a constant.
        """
        inputs = [
            self,
            *(
                make_vector(other) if isinstance(other, list) else self.coerce(other)
                for other in others
            ),
        ]
        dtype = (
            BOOL if op_type in _COMPARISON_OPS else INT64 if op_type in _INDEX_OPS else self.dtype
        )
        if all(operand.constant_value is not None and not operand.is_float for operand in inputs):
            kernel = load_op("", op_type, 18)
            result = np.asarray(kernel.eval(*(x.constant_value for x in inputs), **attributes))
            if result.size <= _MAX_FOLDED_ELEMENTS:
                return Expr(result, dtype)
        return Expr(getattr(opset18, op_type)(*map(to_ir_value, inputs), **attributes), dtype)

    @property
    def constant_value(self) -> NDArray[Any] | None:
        """The elements if this is a constant, otherwise None."""
        return self.value if isinstance(self.value, np.ndarray) else None

    def coerce(self, other: Any) -> Expr:
        """Convert a Python number to a constant of this dtype. Return an `Expr` unchanged."""
        return other if isinstance(other, Expr) else make_constant(other, self.dtype)

    def to(self, dtype: ir.DataType) -> Expr:
        """Cast to `dtype`, or return this value if it already has that dtype."""
        if dtype == self.dtype:
            return self
        if self.constant_value is not None:
            return make_constant(self.constant_value, dtype)
        cast = opset18.Cast(self.value, to=dtype)
        cast.shape = self.value.shape
        return Expr(cast, dtype)

    @property
    def is_float(self) -> bool:
        """Whether the dtype is floating-point."""
        return self.dtype.is_floating_point()

    @property
    def isnan(self) -> Expr:
        """The mask of NaN elements.

        It avoids IsNaN because, with AVX2, OpenVINO's IsNaN and IsInf can corrupt their input.
        """
        upcast = upcast_low_precision(self)
        return ~upcast.equals(upcast)

    @property
    def isinf(self) -> Expr:
        """The mask of infinite elements, of either sign."""
        return abs(upcast_low_precision(self)).equals(np.inf)

    @property
    def dims(self) -> list[int | None]:
        """The static shape, with None for each dynamic size.

        Available only for the inputs of the op being translated, and for casts of them.
        """
        return [dim if isinstance(dim, int) else None for dim in self.value.shape]

    def with_dims(self, dims: Sequence[int | None]) -> Expr:
        """Set the shape in place and return `self`. Default translations read input shapes."""
        self.value.shape = ir.Shape(dims)
        return self

    def get_sizes(self, start: int = 0, end: int | None = None) -> Expr:
        """Return `shape[start:end]` as an int64 vector."""
        if self.value.shape is not None and None not in self.dims[start:end]:
            return make_vector(self.dims[start:end])
        # Shape has `start` and `end` attributes only since opset 15.
        shape = Expr(opset18.Shape(self.value), INT64)
        return shape.op("Slice", [start], [2**31 if end is None else end])

    def get_size(self, axis: int) -> Expr:
        """Return the size of `axis` as an int64 scalar."""
        if self.value.shape is not None and self.dims[axis] is not None:
            return make_constant(self.dims[axis], INT64)
        return Expr(opset18.Shape(self.value), INT64).op("Gather", axis)


def make_constant(value: Any, dtype: ir.DataType) -> Expr:
    """Return a constant of `dtype` from a number or from nested lists of numbers."""
    with np.errstate(over="ignore"):
        return Expr(np.asarray(value).astype(dtype.numpy()), dtype)


def to_ir_value(x: Expr) -> Any:
    """Return the graph value of `x`. A Constant node is emitted only here, so none is unused."""
    if x.constant_value is None:
        return x.value
    constant = opset18.Constant(value=ir.tensor(x.constant_value))
    constant.shape = ir.Shape(x.constant_value.shape)
    return constant


def to_expr(value: Any, dtype: ir.DataType) -> Expr:
    """Convert an operand, either an `Expr` or a Python number, to an `Expr` of `dtype`."""
    return value.to(dtype) if isinstance(value, Expr) else make_constant(value, dtype)


def make_vector(items: Sequence[Any]) -> Expr:
    """Concatenate Python ints, scalars and vectors into one int64 vector."""
    if not any(isinstance(item, Expr) for item in items):
        return make_constant(items, INT64)
    first, *rest = (to_expr(item, INT64).op("Reshape", [-1]) for item in items)
    return first.op("Concat", *rest, axis=0)


def where(condition: Expr, if_true: Any, if_false: Any) -> Expr:
    """Select elementwise. At least one branch must be an `Expr`, which determines the dtype."""
    typed_operand = if_true if isinstance(if_true, Expr) else if_false
    if_true, if_false = typed_operand.coerce(if_true), typed_operand.coerce(if_false)
    if typed_operand.dtype == BOOL:  # onnxruntime has no boolean Where kernel.
        return condition.op("And", if_true).op("Or", (~condition).op("And", if_false))
    result = condition.op("Where", if_true, if_false)
    return Expr(result.value, typed_operand.dtype)


def arange(end: Expr | int) -> Expr:
    """Return the int64 vector `0, 1, ..., end - 1`."""
    return make_constant(0, INT64).op("Range", to_expr(end, INT64), 1)


def ones(shape: Expr) -> Expr:
    """Return an int64 tensor of ones, which the optimizer does not fold into a constant."""
    return Expr(
        opset18.ConstantOfShape(to_ir_value(shape), value=ir.tensor([1], dtype=INT64)), INT64
    )


def upcast_low_precision(x: Expr) -> Expr:
    """Cast float16 and bfloat16 to float32, as torch does internally. Keep any other dtype."""
    return x.to(FLOAT) if x.dtype in (FLOAT16, BFLOAT16) else x


def compute_in_float32[Function: Callable[..., Any]](formula: Function) -> Function:
    """Decorate `formula` to compute 16-bit float operands in float32.

    All `Expr` operands must have the same dtype. A non-boolean result is cast back to it.
    """

    @wraps(formula)
    def compute_upcast(*operands: Any) -> Expr:
        upcast_operands = (
            upcast_low_precision(operand) if isinstance(operand, Expr) else operand
            for operand in operands
        )
        result: Expr = formula(*upcast_operands)
        return result if result.dtype == BOOL else result.to(operands[0].dtype)

    return compute_upcast  # type: ignore[return-value]
