"""Inference time of whole networks on onnxruntime, repaired export against default export."""

import logging
import timeit
import warnings

import onnxruntime
import torch
from torch import nn

from opparity.export import to_onnx


def build_conv_relu(*args, **kwargs):
    return nn.Sequential(nn.Conv2d(*args, **kwargs), nn.ReLU())


class Fire(nn.Module):
    def __init__(self, channels, squeeze_channels):
        super().__init__()
        self.squeeze = build_conv_relu(channels, squeeze_channels, 1)
        self.expand1x1 = build_conv_relu(squeeze_channels, 4 * squeeze_channels, 1)
        self.expand3x3 = build_conv_relu(squeeze_channels, 4 * squeeze_channels, 3, padding=1)

    def forward(self, x):
        x = self.squeeze(x)
        return torch.cat([self.expand1x1(x), self.expand3x3(x)], 1)


def build_squeezenet():
    """Build SqueezeNet 1.1."""
    pool = nn.MaxPool2d(3, 2, ceil_mode=True)
    return nn.Sequential(
        *(build_conv_relu(3, 64, 3, 2), pool, Fire(64, 16), Fire(128, 16)),
        *(pool, Fire(128, 32), Fire(256, 32)),
        *(pool, Fire(256, 48), Fire(384, 48), Fire(384, 64), Fire(512, 64)),
        *(build_conv_relu(512, 1000, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def build_conv_norm(in_channels, out_channels, kernel_size, stride):
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_channels))


class Residual(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        first, second = (
            build_conv_norm(in_channels, out_channels, 3, stride),
            build_conv_norm(out_channels, out_channels, 3, 1),
        )
        self.main = nn.Sequential(first, nn.ReLU(), second)
        self.skip = (
            build_conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def build_resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(build_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Residual, widths, widths[1:], strict=False),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )


def build_transformer():
    layer = nn.TransformerEncoderLayer(384, 6, 1536, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 4)


class MaskedTransformer(nn.Module):
    """The transformer, in which every token whose first feature is large counts as padding."""

    def __init__(self):
        super().__init__()
        self.layers = build_transformer().layers

    def forward(self, x):
        padding_mask = x[..., 0] > 1
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding_mask)
        return x


def make_runner(program, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda: session.run(None, {session.get_inputs()[0].name: x.numpy()})


def list_op_types(program):
    return [node.op_type for node in program.model.graph]


logging.disable()
warnings.simplefilter("ignore")
torch.manual_seed(0)
image, tokens = torch.randn(1, 3, 224, 224), torch.randn(1, 128, 384)
print("| Network | Default, ms | Repaired | With `finite=True` |\n|---|--:|--:|--:|")
for name, model, x in (
    ("SqueezeNet 1.1", build_squeezenet(), image),
    ("ResNet-18", build_resnet18(), image),
    ("Transformer encoder, 4 layers", build_transformer(), tokens),
    ("The same with a padding mask", MaskedTransformer(), tokens),
):
    default_program = torch.onnx.export(model.eval(), (x,), verbose=False)
    repaired_programs = [
        to_onnx(model, (x,), finite=is_finite, verbose=False) for is_finite in (False, True)
    ]
    runners = [make_runner(program, x) for program in (default_program, *repaired_programs)]
    rounds = [[timeit.timeit(run, number=2) / 2 for run in runners] for _ in range(30)]
    default_seconds, *repaired_seconds = map(min, zip(*rounds, strict=True))
    cells = [
        "the default graph"
        if list_op_types(program) == list_op_types(default_program)
        else f"{seconds / default_seconds:.2f} times"
        for program, seconds in zip(repaired_programs, repaired_seconds, strict=True)
    ]
    print(f"| {name} | {1000 * default_seconds:.1f} | {' | '.join(cells)} |")
