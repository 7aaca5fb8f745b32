"""The repair of LSTM layers with a projection."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opparity.export.repair.registry import register_decomposition


def _run_projected_lstm(x: Tensor, h: Tensor, c: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """Run one direction of one layer as a plain LSTM, and return its output and its final states.

    The plain LSTM carries the hidden state before the projection, so the projection is folded into
    the recurrent weight. The initial state `h` is already projected, and so cannot be passed as a
    state. It enters as additional input features of the first step.
    """
    input_weight, recurrent_weight, *biases, projection = weights
    features = torch.cat([x, F.pad(h, (0, 0, 0, 0, 0, x.shape[0] - 1))], -1)
    parameters = [torch.cat([input_weight, recurrent_weight], 1), recurrent_weight @ projection]
    options = (bool(biases), 1, 0.0, False, False, False)
    output, h, c = torch.lstm(features, (torch.zeros_like(c), c), parameters + biases, *options)
    return [F.linear(output, projection), F.linear(h, projection), c]


@register_decomposition("lstm-projection", "lstm.input")
def decompose_projected_lstm(
    op: Any,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Any:
    """Run each layer and direction as a plain LSTM with a projected output.

    Without this repair:
        An LSTM with `proj_size` gives an invalid model.
    """
    if states[0].shape[-1] == states[1].shape[-1]:
        return None
    x = x.transpose(0, 1) if is_batch_first else x
    weight_count = 5 if has_biases else 3
    final_states: list[list[Tensor]] = []
    for layer in range(layer_count):
        outputs = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            index = len(final_states)
            output, *state = _run_projected_lstm(
                x.flip(0) if is_reversed else x,
                states[0][index : index + 1],
                states[1][index : index + 1],
                weights[index * weight_count : (index + 1) * weight_count],
            )
            outputs.append(output.flip(0) if is_reversed else output)
            final_states.append(state)
        x = F.dropout(torch.cat(outputs, -1), dropout, train and layer < layer_count - 1)
    h, c = map(torch.cat, zip(*final_states, strict=True))
    return x.transpose(0, 1) if is_batch_first else x, h, c
