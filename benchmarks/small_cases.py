"""Distinct small cases in shuffled order. One op in twelve, `digamma`, has no translation."""

import os
import random

import torch
from torch import nn
from torch.nn import functional

from opparity import Case

CASE_COUNT = int(os.environ.get("CASES", 1200))
OPS = {
    "floor": torch.floor,
    "rsqrt": lambda x: torch.rsqrt(x.abs() + 1),
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "leaky_relu": nn.LeakyReLU(0.2),
    "tanh_": torch.tanh_,
    "mul": lambda x: x * 1.5,
    "clamp": lambda x: x.clamp(-0.5, 0.5),
    "avg_pool2d": nn.AvgPool2d(2),
    "max_pool2d": nn.MaxPool2d(3, 2, 1),
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d(1),
    "digamma": torch.digamma,
}

CASES = []
for index in range(CASE_COUNT):
    (name, op), shape_index = list(OPS.items())[index % len(OPS)], index // len(OPS)
    shape = (1 + shape_index // 100, 2, 4 + shape_index % 10, 4 + shape_index // 10 % 10)
    CASES.append(Case(f"{name}/shape={'x'.join(map(str, shape))}", op, (torch.randn(shape),)))
random.Random(0).shuffle(CASES)
