"""Decompositions of complex ops that have no translation, and repairs of Fourier transforms.

The exporter represents a complex tensor as a real one with a last axis of size 2. It looks up
translations of complex ops apart from a `custom_translation_table`, so these are decompositions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opparity.export.repair.export_context import bind_op_arguments
from opparity.export.repair.expression import Expr
from opparity.export.repair.registry import register_decomposition, register_translation
from opparity.export.repair.translation import OpCall


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_complex()


def _name_arguments(op: Any, z: Tensor, args: Sequence[Any]) -> dict[str, Any]:
    """Return the arguments after `z` by their names in the op's schema."""
    return dict(list(bind_op_arguments(op, (z, *args), {}).items())[1:])


def _split_parts(z: Tensor) -> list[Tensor]:
    """Return the real and the imaginary part of `z`."""
    pairs = torch.view_as_real(z.resolve_conj())
    return [pairs[..., 0], pairs[..., 1]]


@register_decomposition(
    "complex-views",
    "unsqueeze squeeze squeeze.dim squeeze.dims select.int expand unbind.int split.Tensor "
    "split_with_sizes chunk",
)
def decompose_complex_view(op: Any, z: Tensor, *args: Any) -> Any:
    """Apply the view to the real representation, so that the result still shares memory with `z`.

    Without this repair:
        `unsqueeze`, `squeeze`, `select`, `expand`, `unbind`, `split` and `chunk` of a complex
        tensor have no translation, or give an invalid model.
    """
    if not z.is_complex() or (
        op is torch.ops.aten.squeeze.dim and z.ndim and z.shape[args[0]] == 1
    ):
        return None
    if z.is_conj():
        return tree_map_only(Tensor, torch.conj, op(z.conj(), *args))
    arguments = _name_arguments(op, z, args)
    rank = z.ndim + (op is torch.ops.aten.unsqueeze.default)
    if "size" in arguments:
        arguments["size"] = [*arguments["size"], 2]
    if rank and "dim" in arguments:  # A negative axis would count the new last axis.
        dim = arguments["dim"]
        arguments["dim"] = dim % rank if isinstance(dim, int) else [axis % rank for axis in dim]
    return tree_map_only(Tensor, torch.view_as_complex, op(torch.view_as_real(z), **arguments))


@register_decomposition(
    "complex-copies", "index.Tensor index_select gather repeat pad constant_pad_nd zeros_like"
)
def decompose_complex_copy(op: Any, z: Tensor, *args: Any) -> Any:
    """Apply the op to the real and the imaginary part.

    Without this repair:
        Indexing, `gather`, `repeat`, `pad` and `zeros_like` of a complex tensor have no
        translation.
    """
    if not z.is_complex():
        return None
    arguments = _name_arguments(op, z, args)
    if arguments.get("value") or arguments.get("dtype"):
        return None
    return torch.complex(*(op(part, **arguments) for part in _split_parts(z)))


@register_decomposition(
    "complex-arithmetic", "exp pow.Tensor_Scalar where.self conj_physical mul.Tensor"
)
def decompose_complex_arithmetic(op: Any, *args: Any) -> Any:
    """Compute the op from the real and the imaginary parts.

    Without this repair:
        `exp`, `z ** 2`, `where` and `conj_physical` of complex tensors have no translation, nor has
        the product of a real tensor and a complex number.
    """
    name, z = op.overloadpacket.__name__, args[0]
    if name == "mul":
        is_real = isinstance(z, Tensor) and z.is_floating_point()
        factor = args[1]
        return (
            torch.complex(z * factor.real, z * factor.imag)
            if is_real and isinstance(factor, complex)
            else None
        )
    if name == "where":
        if not all(map(_is_complex, args[1:])):
            return None
        pairs = zip(_split_parts(args[1]), _split_parts(args[2]), strict=True)
        return torch.complex(*(torch.where(z, a, b) for a, b in pairs))
    if not z.is_complex() or (name == "pow" and args[1] != 2):
        return None
    if name == "pow":
        return z * z
    real, imaginary = _split_parts(z)
    return torch.polar(real.exp(), imaginary) if name == "exp" else torch.complex(real, -imaginary)


@register_decomposition(
    "padded-fft",
    "fft_fft fft_ifft fft_irfft fft_hfft fft_fft2 fft_ifft2 fft_irfft2 fft_hfft2 "
    "fft_fftn fft_ifftn fft_irfftn fft_hfftn",
)
def decompose_padded_fft(op: Any, x: Tensor, sizes: Any, dims: Any, norm: Any) -> Any:
    """Pad the input to the length of the transform before the transform itself.

    Without this repair:
        A complex FFT that is longer than its input does not export.
    """
    name = op.overloadpacket.__name__
    is_single_axis = name[-1] not in "2n"
    if sizes is None or (is_single_axis and not x.is_complex()):
        return None
    lengths = [sizes] if is_single_axis else list(sizes)
    axes = [dims] if is_single_axis else dims or range(-len(lengths), 0)
    if name.startswith(("fft_irfft", "fft_hfft")) and lengths[-1] != -1:
        lengths[-1] = lengths[-1] // 2 + 1
    padding: list[Any] = [0] * (2 * x.ndim)
    for axis, length in zip(axes, lengths, strict=True):
        if length > x.shape[axis]:
            padding[2 * (-axis - 1) % len(padding) + 1] = length - x.shape[axis]
    if all(isinstance(size, int) and size == 0 for size in padding):
        return None
    return op(torch.ops.aten.constant_pad_nd.default(x, padding), sizes, dims, norm)


@register_decomposition("unbatched-istft", "istft")
def decompose_unbatched_istft(op: Any, z: Tensor, *args: Any) -> Any:
    """Add a temporary batch axis around `istft`.

    Without this repair:
        `istft` of an input without a batch axis does not export.
    """
    return None if z.ndim != 2 else op(torch.ops.aten.unsqueeze.default(z, 0), *args)[0]


@register_translation("negated-view", "_neg_view")
def translate_negated_view(call: OpCall, x: Expr) -> Any:
    """Translate a lazy negation to Neg.

    Without this repair:
        The imaginary part of a conjugate, `z.conj().imag`, has no translation.
    """
    return -x
