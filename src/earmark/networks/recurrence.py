"""A bidirectional GRU that exports as ONNX's own operator.

PyTorch's exporter would first trace it frame by frame, which takes over a minute.
"""

from typing import Any

import torch
from torch import Tensor, nn


def recur(gru: nn.GRU, x: Tensor) -> Tensor:
    """(batch, frames, width) to (batch, frames, 2 * units)."""
    if not torch.compiler.is_compiling():
        return gru(x)[0]

    def weights(kind: str, layer: int) -> Tensor:
        both = torch.stack([getattr(gru, f"{kind}_l{layer}{way}") for way in ("", "_reverse")])
        reset, update, new = both.chunk(3, dim=1)
        return torch.cat([update, reset, new], dim=1)

    x = x.transpose(0, 1)
    for layer in range(gru.num_layers):
        bias = torch.cat([weights("bias_ih", layer), weights("bias_hh", layer)], dim=1)
        x = _layer(x, weights("weight_ih", layer), weights("weight_hh", layer), bias)
        x = x.transpose(1, 2).flatten(2)
    return x.transpose(0, 1)


@torch.library.custom_op("earmark::gru_layer", mutates_args=())
def _layer(x: Tensor, inputs: Tensor, hidden: Tensor, bias: Tensor) -> Tensor:
    raise NotImplementedError("This operator is only for exporting.")


@_layer.register_fake
def _shape(x: Tensor, inputs: Tensor, hidden: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], 2, x.shape[1], hidden.shape[2])


def _in_onnx(x: Any, inputs: Any, hidden: Any, bias: Any) -> Any:
    from onnxscript import opset18

    options: Any = {"direction": "bidirectional", "linear_before_reset": 1}
    return opset18.GRU(x, inputs, hidden, bias, hidden_size=hidden.shape[2], **options)[0]


TRANSLATIONS: dict[Any, Any] = {torch.ops.earmark.gru_layer.default: _in_onnx}
