"""A network that triggers two exporter bugs: `opparity scan examples/small_model.py:build`."""

import torch
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = nn.AvgPool2d(2, divisor_override=1)
        self.confident = nn.LogSigmoid()
        self.doubtful = nn.LogSigmoid()

    def forward(self, x):
        x = self.pool(x)
        # The same op twice. Only the inputs of the second call cause a mismatch.
        return self.confident(x) + self.doubtful(x - 100)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head = Head()

    def forward(self, image, *, scale=1.0):
        return self.head(self.stem(image).tanh() * scale)


def build():
    return Net(), (torch.randn(1, 3, 10, 10),)
