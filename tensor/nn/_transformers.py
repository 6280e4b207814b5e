"""PyTorch's transformer layers. Their masks are those of `MultiheadAttention`, so true hides."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from tensor import _ops as ops
from tensor._core.modes import DeviceLike
from tensor._core.tensor import Tensor
from tensor.nn import init
from tensor.nn._activations import relu
from tensor.nn._containers import ModuleList
from tensor.nn._gelu import gelu
from tensor.nn._layers import Linear
from tensor.nn._module import Module
from tensor.nn._multihead import MultiheadAttention
from tensor.nn._norm_layers import LayerNorm
from tensor.nn._plain_layers import Dropout

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {"relu": relu, "gelu": gelu}


class _Layer(Module):
    _reads_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        device: DeviceLike | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation is 'relu', 'gelu' or a function, not {activation!r}")
        options = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options)
        if self._reads_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options)
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **options) for _ in range(2))
        if self._reads_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, **options)
        self.dropout, self.norm_first = Dropout(dropout), norm_first
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

    def _residual(self, x: Tensor, norm: LayerNorm, block: Function) -> Tensor:
        return x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(
    attention: MultiheadAttention, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, causal: Any
) -> Function:
    """To `memory`, or without that to the input itself."""

    def block(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        return attention(x, source, source, padding, False, mask, is_causal=bool(causal))[0]

    return block


class TransformerEncoderLayer(_Layer):
    """Self-attention and then two linear layers, each with a residual connection and a norm."""

    _reads_memory = False

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = False,
    ) -> Tensor:
        x = self._residual(src, self.norm1, _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal))
        return self._residual(x, self.norm2, self._feed_forward)


class TransformerDecoderLayer(_Layer):
    """As `TransformerEncoderLayer`, with attention to `memory` after the self-attention."""

    _reads_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        to_self = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        x = self._residual(self._residual(tgt, self.norm1, to_self), self.norm2, to_memory)
        return self._residual(x, self.norm3, self._feed_forward)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _run(self, x: Tensor, *args: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, and then `norm`. PyTorch's last two options are taken, and change nothing."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        return self._run(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """Copies of a layer, and then `norm`. It is called as the layer is."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(self, tgt: Tensor, memory: Tensor, *masks: Any, **options: Any) -> Tensor:
        return self._run(tgt, memory, *masks, **options)


class Transformer(Module):
    """An encoder and a decoder. The other keywords are those of their layers."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        **options: Any,
    ) -> None:
        super().__init__()
        given = d_model, nhead, dim_feedforward, dropout, activation
        encoding, decoding = TransformerEncoderLayer(*given, **options), TransformerDecoderLayer(*given, **options)
        self.encoder = TransformerEncoder(encoding, num_encoder_layers, encoding.norm1)
        self.decoder = TransformerDecoder(decoding, num_decoder_layers, decoding.norm1)
        self.d_model, self.nhead = d_model, nhead
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: DeviceLike | None = None, dtype: Any = None) -> Tensor:
        """`-inf` above the diagonal, and 0 elsewhere."""
        return ops.triu(ops.full((sz, sz), -math.inf, dtype=dtype, device=device), k=1)
