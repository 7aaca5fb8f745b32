"""One case per repair that fails without the repair. benchmarks/repairs.py also times these."""

from math import inf, nan

import torch
from torch import tensor
from torch.nn import functional as F

from opparity import Case

image = torch.linspace(-3, 3, 2 * 3 * 9 * 12).sin().reshape(2, 3, 9, 12)
image_with_nans = image.masked_fill(image > 0.9, nan)
volume = image.reshape(2, 3, 3, 6, 6)
ramp = torch.linspace(0.1, 0.9, 8)
integers = torch.arange(-4, 4)
uint8_values = torch.arange(8, dtype=torch.uint8)
flags = integers > 0
kernel = torch.linspace(-1, 1, 36).reshape(3, 3, 2, 2)
projected_lstm = torch.nn.LSTM(12, 6, 2, batch_first=True, bidirectional=True, proj_size=4)
aten = torch.ops.aten
# A case may draw random numbers if its result is certain, and it restores the generator's state.
restore_generator = torch.random.fork_rng(devices=[])


def make_vector(*values, dtype=None):
    return tensor(values, dtype=dtype)


def define_example(op, *inputs, **options):
    """Return a function that builds the case from its name."""
    return lambda name: Case(name, op, inputs, **options)


_CASE_FACTORIES = {
    "abs-dtype": define_example(torch.abs, ramp.half()),
    "adaptive-avg-pool": define_example(
        lambda x: F.adaptive_avg_pool2d(x, 3), image, more_inputs=[(image[:, :, :8, :10],)]
    ),
    "adaptive-max-pool": define_example(
        lambda x: F.adaptive_max_pool2d(x, (4, 5), True), image_with_nans
    ),
    "addcdiv-order": define_example(
        lambda x, y: torch.addcdiv(x, y, y, value=0.5), make_vector(1.0), make_vector(1e-45)
    ),
    "alias-promotion": define_example(lambda x: torch.multiply(x, 0.5), integers.int()),
    "all-axes": define_example(torch.amax, image),
    "angle-nan": define_example(torch.angle, make_vector(nan, -1)),
    "angle-zero": define_example(torch.angle, make_vector(-0.0, 0, 1)),
    "antialias": define_example(
        lambda x: F.interpolate(x, (2, 2), mode="bilinear", align_corners=True, antialias=True),
        image,
    ),
    "atan2": define_example(torch.atan2, make_vector(0.0, inf), make_vector(-0.0, inf)),
    "attention-forms": define_example(F.scaled_dot_product_attention, *[image[0]] * 3),
    "attention-logsumexp": define_example(
        aten._scaled_dot_product_flash_attention_for_cpu, *[image] * 3
    ),
    "batch-statistics": define_example(
        lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3), training=True), image + 1
    ),
    "bernoulli": define_example(restore_generator(torch.bernoulli), flags.float()),
    "bfloat16": define_example(torch.sin, ramp.bfloat16()),
    "bfloat16-sequence": define_example(lambda x: torch.vstack([x, x]), ramp.bfloat16()),
    "bool-arithmetic": define_example(torch.clamp_min, flags, ~flags),
    "bool-order": define_example(lambda x: x.sort().values, flags),
    "bool-where": define_example(lambda x, mask: x.masked_fill(mask, True), flags, integers < -2),
    "broadcast-copy": define_example(lambda x: x.clone().copy_(x[:1]), image),
    "bucketize": define_example(torch.bucketize, ramp, ramp[:3], more_inputs=[(ramp, ramp)]),
    "byte-resizing": define_example(
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        tensor([[[[0, 255]]]], dtype=torch.uint8),
    ),
    "cdist": define_example(lambda x: torch.cdist(x, x, 1), image),
    "certain-outcome": define_example(restore_generator(lambda x: F.dropout(x, 1.0)), image),
    "complex-arithmetic": define_example(lambda x: torch.complex(x, x).exp(), image),
    "complex-copies": define_example(lambda x: torch.complex(x, -x).repeat(2), ramp),
    "complex-views": define_example(lambda x: torch.complex(x, -x).unsqueeze(-1), image),
    "constant-windows": define_example(lambda x: x * torch.hamming_window(12), image),
    "convolution-arguments": define_example(lambda x: F.conv2d(x, kernel, stride=[2]), image),
    "copysign": define_example(torch.copysign, make_vector(1.0, -2), make_vector(-0.0, 3)),
    "cross-axis": define_example(lambda x: torch.cross(x, x.flip(1)), image[..., :3]),
    "cross-entropy": define_example(
        lambda x, target: F.cross_entropy(x, target, label_smoothing=0.2),
        image,
        (image[:, 0] > 0).long(),
    ),
    "cubic-volume": define_example(
        lambda x, grid: F.grid_sample(x, grid, "bicubic", "reflection", True),
        volume,
        volume[..., :3],
    ),
    "cummax-cummin": define_example(lambda x: x.cummax(3), image_with_nans),
    "cumprod": define_example(lambda x: x.cumprod(0), ramp),
    "determinant-outputs": define_example(lambda x: aten._linalg_det(x)[0], image[..., :2, :2]),
    "diagonal": define_example(lambda x: x.diagonal(0, 2, 3), image_with_nans),
    "diagonal-scatter": define_example(lambda x: x.diagonal_scatter(x[..., 0] * 2, 0, 2, 3), image),
    "digamma": define_example(torch.digamma, ramp * 20 - 10.1),
    "divisor-override": define_example(lambda x: F.avg_pool2d(x, 3, divisor_override=1), image),
    "dropped-accumulation": define_example(
        lambda x, y: x.index_put((torch.arange(2),), y, accumulate=True), image, image + 1
    ),
    "dropped-constant": define_example(lambda x: (x * 1.000005 - x) * 1e6, make_vector(1.0)),
    "dropped-reshapes": define_example(
        lambda x, y: (x.reshape(-1, 3, 4) @ y.reshape(-1, 4, 3)).reshape(len(x), 6, 6),
        image[:, 0, :6, :8],
        image[:, 1, :8, :6],
    ),
    "dropped-window": define_example(lambda x: F.avg_pool2d(x, 1, 3, ceil_mode=True), image),
    "dynamic-capture": define_example(
        torch.nn.MaxPool1d(3), image[0], more_inputs=[(image[0, :, :, :7],)]
    ),
    "dynamic-irfft": define_example(torch.fft.hfft, image, more_inputs=[(image[..., :9],)]),
    "dynamic-roll": define_example(torch.fft.fftshift, ramp, more_inputs=[(ramp[:5],)]),
    "dynamic-sections": define_example(
        lambda x: x.tensor_split(3), ramp, more_inputs=[(ramp[:7],)]
    ),
    "dynamic-squeeze": define_example(lambda x: x.squeeze(0), ramp, more_inputs=[(ramp[:5],)]),
    "einsum-ellipsis": define_example(lambda x: torch.einsum("...ij,...kj->...ik", x, x[0]), image),
    "embedding-max-norm": define_example(
        lambda x: F.embedding(tensor([1, 2]), x * 9, max_norm=2, norm_type=inf), image[0, 0]
    ),
    "empty-input": define_example(lambda x: x.topk(0).values, ramp),
    "empty-mean": define_example(lambda x: x.mean(1), torch.ones(2, 0)),
    "empty-mse": define_example(F.mse_loss, ramp[:0], ramp[:0]),
    "empty-result": define_example(lambda x: F.unfold(x, 2), image[:0]),
    "erfc": define_example(torch.erfc, ramp + 5),
    "erfcx": define_example(torch.special.erfcx, ramp * 20),
    "erfinv": define_example(torch.erfinv, ramp),
    "exact-bounds": define_example(lambda x: F.hardtanh(x, 1, 2**31 - 1), uint8_values.int()),
    "expm1": define_example(torch.expm1, ramp * 1e-8),
    "extremes-nan": define_example(lambda x: x.amax(3), image_with_nans),
    "failed-folding": define_example(
        lambda x: torch.cat([x, -x]).split(x.shape[0]), ramp, more_inputs=[(ramp[:5],)]
    ),
    "float16-factor": define_example(lambda x: x * 1e6, ramp.half() / 100),
    "float16-steps": define_example(
        lambda x, y: torch.lerp(x, y, 1.2), make_vector(99.75).half(), make_vector(12.67).half()
    ),
    "float64-celu": define_example(F.celu, make_vector(1e200, -1, dtype=torch.float64)),
    "float64-infinity": define_example(torch.isinf, make_vector(1e200, inf, dtype=torch.float64)),
    "float64-log-softmax": define_example(
        lambda x: x.log_softmax(1), tensor([[1, nan, 2]]).double()
    ),
    "float64-scalar": define_example(torch.nan_to_num, make_vector(inf, 1, dtype=torch.float64)),
    "fmax-fmin": define_example(torch.fmax, make_vector(nan, 1), make_vector(2.0, nan)),
    "fractional-max-pool": define_example(
        lambda x, random_samples: F.fractional_max_pool2d(x, 3, 4, _random_samples=random_samples),
        image,
        torch.full((2, 3, 2), 0.3),
    ),
    "fused-bounds": define_example(lambda x: x.clamp(-5, -2).relu(), make_vector(-3.0, 1)),
    "fused-extremes": define_example(
        lambda x: torch.minimum(x.clamp(min=1), tensor([[[-1.0]]])), image[0, 0]
    ),
    "gaussian-nll-loss": define_example(F.gaussian_nll_loss, ramp, -ramp, ramp),
    "glu": define_example(F.glu, tensor([[1e20, -20.5]])),
    "grid-sampler-3d": define_example(
        lambda x, grid: torch.grid_sampler_3d(x, grid, 0, 0, False), volume, volume[..., :3]
    ),
    "growing-buffer": define_example(lambda x, out: torch.neg(x, out=out), image, torch.empty(0)),
    "half-logsumexp": define_example(lambda x: x.logsumexp(1), tensor([[800.0, 1]]).half()),
    "heaviside-nan": define_example(torch.heaviside, make_vector(nan, 0), make_vector(1.0, 2)),
    "hypot": define_example(torch.hypot, make_vector(3e30, 3), make_vector(4e30, 4)),
    "i0": define_example(torch.i0, ramp * 20),
    "ignored-addend": define_example(
        lambda x, y: torch.baddbmm(x, y, y.mT, beta=0), image_with_nans[1, :, :, :9], image[0]
    ),
    "index-reduce": define_example(
        lambda x: x.index_reduce(1, tensor([2, 0, 2]), x * 2, "mean"), image
    ),
    "inferred-size": define_example(
        lambda x: x[:, :0].reshape(x.shape[0], 0, 7),
        image,
        more_inputs=[(image.repeat(2, 1, 1, 1),)],
    ),
    "integer-avg-pool": define_example(lambda x: F.avg_pool2d(x, 3), (image * 2**57).long() + 1),
    "integer-divide": define_example(torch.divide, integers, integers + 9),
    "integer-finiteness": define_example(torch.isfinite, integers),
    "integer-max-pool": define_example(lambda x: F.max_pool2d(x, 3), (image * 99).long() + 2**60),
    "integer-mean": define_example(lambda x: x.mean(0, dtype=torch.float32), integers),
    "integer-rounding": define_example(torch.floor, integers),
    "integers-to-float": define_example(torch.special.erf, integers),
    "isclose": define_example(torch.isclose, make_vector(1e-9, 1), make_vector(0.0, 2)),
    "joined-operands": define_example(lambda x, y: torch.stack([x, y]), ramp, integers),
    "kthvalue": define_example(lambda x: x.kthvalue(2), image),
    "layer-statistics": define_example(
        lambda x: aten.native_layer_norm(x, [12], None, None, 1e-5), image.double()
    ),
    "lerp": define_example(torch.lerp, make_vector(inf), make_vector(-inf), make_vector(-1.0)),
    "lgamma": define_example(torch.lgamma, ramp * 20 - 10.1),
    "list-of-one": define_example(lambda x: F.avg_pool2d(x, [2]), image),
    "log1p": define_example(torch.log1p, ramp * 1e-8),
    "logaddexp": define_example(torch.logaddexp, make_vector(100.0, 1), make_vector(100.0, 2)),
    "logcumsumexp": define_example(lambda x: x.logcumsumexp(0), make_vector(0.0, 200)),
    "logit-bounds": define_example(lambda x: torch.logit(x, 0.6), ramp),
    "logit-nan": define_example(lambda x: torch.logit(x, 0.01), make_vector(nan, 0.3)),
    "logsigmoid": define_example(F.logsigmoid, make_vector(-100.0, 1)),
    "lstm-projection": define_example(projected_lstm, image[0]),
    "masked-row": define_example(
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
        image,
        torch.ones(9, 9, dtype=torch.bool).tril(-1),
    ),
    "masked-select": define_example(torch.masked_select, ramp, flags),
    "max-pool-nan": define_example(lambda x: F.max_pool2d(x, 3), image_with_nans),
    "median": define_example(lambda x: x.median(-1), image_with_nans),
    "mixed-bounds": define_example(lambda x: x.clamp(1e-6, 1), image),
    "mixed-indices": define_example(lambda x, index: x[index], ramp, integers.int()),
    "mode": define_example(lambda x: x.round().mode().values, image),
    "multinomial": define_example(
        restore_generator(lambda x: x.exp().multinomial(12).sort().values), image[0, 0]
    ),
    "nearest-exact": define_example(
        lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
        image[:, :, :5, :7],
        more_inputs=[(image[:, :, :9, :11],)],
    ),
    "nearest-reflection": define_example(
        lambda x, grid: F.grid_sample(x, grid, "nearest", "reflection", False),
        volume[..., :2, :4, :4],
        (torch.arange(-24, 24) / 8).reshape(2, 2, 2, 2, 3) * 1.5,
    ),
    "negated-view": define_example(lambda x: torch.complex(x, x).conj().imag * 2, image),
    "negative-dim": define_example(lambda x: x.unique_consecutive(dim=-1), integers // 3),
    "non-finite-grid": define_example(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        image,
        image_with_nans.reshape(2, 9, -1, 2),
    ),
    "nonzero-static": define_example(lambda x: x.nonzero_static(size=5), flags),
    "number-first": define_example(lambda x: torch.mul(2.5, x), ramp),
    "one-sided-clamp": define_example(lambda x: x.clamp_min(0), make_vector(inf, -1)),
    "output-padding": define_example(
        lambda x: F.conv_transpose2d(x, kernel, output_padding=1, dilation=2), image
    ),
    "padded-fft": define_example(lambda x: torch.fft.fft2(x, (16, 16)), image),
    "pdist": define_example(F.pdist, image[0, 0]),
    "power": define_example(torch.pow, ramp.half(), ramp),
    "prelu-nan": define_example(F.prelu, tensor([[0.0, -1]]), make_vector(nan, 2)),
    "put": define_example(lambda x, index: x.put(index, x * 2, True), ramp, integers),
    "reduction-dtype": define_example(torch.all, uint8_values),
    "remainder": define_example(torch.remainder, make_vector(-7.5, 1), make_vector(-0.1, 3)),
    "repeat-interleave": define_example(
        lambda x, counts: x.repeat_interleave(counts), ramp, flags.int()
    ),
    "rounded-division": define_example(
        torch.floor_divide, make_vector(-2.5, 1), make_vector(-0.001, 3)
    ),
    "rounding-first": define_example(
        lambda x: x.sum(dtype=torch.float16), make_vector(1000.2, -1000)
    ),
    "rrelu": define_example(F.rrelu, image),
    "scalar-constant": define_example(lambda x: torch.special.xlog1py(x, 2.0), ramp),
    "scalar-index": define_example(lambda x: x.index_add(1, tensor(2), x[:, :1]), image),
    "scalar-nonzero": define_example(torch.nonzero, tensor(2.0)),
    "scalar-reduction": define_example(lambda x: x.amax(0), tensor(2.0)),
    "scatter-dtypes": define_example(
        lambda x, index: x.scatter_add(0, index, x), ramp.half(), flags.long()
    ),
    "scatter-extremes": define_example(
        lambda x, index: x.scatter_reduce(0, index, x * -inf, "amax", include_self=False),
        ramp,
        flags.long(),
    ),
    "scatter-mean": define_example(
        lambda x, index: x.scatter_reduce(0, index, x, "mean"), ramp, flags.long()
    ),
    "scatter-reduce-argument": define_example(
        lambda x, index: x.scatter(0, index, 2, reduce="add"), ramp, flags.long()
    ),
    "scatter-shapes": define_example(lambda x: x.scatter(0, tensor([2, 0]), x * 2), ramp),
    "searchsorted": define_example(lambda x: torch.searchsorted(ramp, x), image),
    "sign-nan": define_example(torch.sign, make_vector(nan, -2)),
    "signbit": define_example(torch.signbit, make_vector(-0.0, 1)),
    "size-exponent": define_example(
        lambda x: x.float_power(1 / x.shape[0]), ramp, more_inputs=[(ramp[:5],)]
    ),
    "size-operand": define_example(
        lambda x: x % x.shape[0], integers, more_inputs=[(integers[:5],)]
    ),
    "small-integer-product": define_example(lambda x: x @ x, uint8_values * 9),
    "softmax-dtype": define_example(lambda x: x.softmax(0, dtype=torch.float32), integers),
    "split-count": define_example(lambda x: x[:, :0].split(2, 1), image),
    "stable-sort": define_example(lambda x: x.round().sort(stable=True), image_with_nans),
    "strided-storage": define_example(lambda x: x.mT.as_strided((2, 3), (5, 1)), image),
    "tiny-addend": define_example(lambda x: x / (x + 1e-8), make_vector(0.0, 1)),
    "total-weight": define_example(
        lambda x, target: aten.nll_loss_forward(x, target, None, 1, -100),
        image[:, :, 0, 0],
        tensor([2, 0]),
    ),
    "truths": define_example(torch.any, flags[:0]),
    "unbatched-fold": define_example(lambda x: F.unfold(x, 2), image[0]),
    "unbatched-istft": define_example(lambda x: torch.istft(torch.complex(x, -x), 16), image[0, 0]),
    "unchanged-view": define_example(lambda x: x.squeeze(1), image),
    "unique-consecutive": define_example(lambda x: x.round().unique_consecutive(True, True), image),
    "unreduced-loss": define_example(
        lambda x, target: F.cross_entropy(x, target, reduction="none"),
        image[:, :, 0, 0],
        tensor([2, 0]),
        more_inputs=[(image[0, :, :3, 0], tensor([2, 0, 1]))],
    ),
    "unsigned-bytes": define_example(torch.neg, uint8_values),
    "unsigned-shift": define_example(torch.bitwise_right_shift, uint8_values + 200, uint8_values),
    "unused-statistics": define_example(
        lambda x, y: torch.native_batch_norm(x, y, y, y, y, False, 0.1, 1e-5), image, ramp[:3]
    ),
    "variance": define_example(lambda x: x.var(0, correction=3), make_vector(1.0, 2)),
    "wrapped-bound": define_example(lambda x: x.clamp(-1, 300), uint8_values),
    "xlogy-nan": define_example(torch.xlogy, make_vector(0.0, 1), make_vector(nan, 2)),
}
EXAMPLES = {name: make_case(name) for name, make_case in _CASE_FACTORIES.items()}
