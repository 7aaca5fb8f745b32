"""Pretrained models for the float16 and int8 benchmarks. Requires transformers."""

import onnx
import torch
import transformers as hf
from torch import nn

CHECKPOINTS = {
    "resnet18": "microsoft/resnet-18",
    "resnet50": "microsoft/resnet-50",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "dinov2": "facebook/dinov2-small",
    "distilgpt2": "distilbert/distilgpt2",
    "distilbert": "distilbert/distilbert-base-uncased",
}


class FirstOutput(nn.Module):
    """A transformers model with one input and its first output."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def load_model(name):
    """Return the model in evaluation mode, and a seeded input for it."""
    torch.manual_seed(0)
    checkpoint = CHECKPOINTS[name]
    if name.startswith("resnet"):
        model = hf.AutoModelForImageClassification.from_pretrained(checkpoint)
    else:
        model = hf.AutoModel.from_pretrained(checkpoint)
        model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        # Smooth noise is closer to a photograph than white noise is.
        x = nn.functional.interpolate(torch.randn(2, 3, 28, 28), (224, 224), mode="bilinear")
    else:
        x = torch.randint(1000, 20_000, (2, 32))
    return FirstOutput(model).eval(), x


def export_model(model, x, path):
    """Export `model` to `path`, with the input name `x`."""
    program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
    onnx.save(program.model_proto, path)
