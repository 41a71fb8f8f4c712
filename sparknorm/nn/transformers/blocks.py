"""Attention and the encoder block. Both work on packed tokens, so nothing is padded."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, no_pullback
from sparknorm.core.fields import InitialValues, child, config, initializer
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.kernels import transformer
from sparknorm.nn.layers.activations import Dropout
from sparknorm.nn.layers.linear import Linear
from sparknorm.nn.norms.row_norms import LayerNorm


@dataclass
class Packing:
    """How the tokens of a batch lie in one matrix: row r has those from offsets[r] to the next.

    Args:
        bias: What attention adds to a score, by head and distance, as `kernels.transformer` says.
        bias_gradient: Each row's gradient of `bias`, to which every pullback of attention adds.
        first_only: In inference, give only the first token of each row.
    """

    offsets: Array
    bias: Array | None = None
    bias_gradient: Array | None = None
    first_only: bool = False

    def kept(self, tokens: Array) -> Array:
        return tokens[self.offsets[:-1]] if self.first_only else tokens


class _OverTokens(Module):
    """Takes rows of (tokens, width). A `TransformerEncoder` gives it rows of any lengths."""

    keeps_shape: ClassVar[bool] = True

    width: int = config(checks.integer(1))
    heads: int = config(checks.integer(1))

    def validate(self) -> None:
        if self.width % self.heads:
            raise ConfigError(f"{self.label}: {self.heads} heads do not divide {self.width}")

    def check_shape(self, shape: Shape) -> None:
        if len(shape) != 3 or shape[2] != self.width:
            raise ShapeError(f"{self.label} takes rows of (tokens, {self.width}), not {shape[1:]}")

    def on_tokens(self, x: Array, packing: Packing, ctx: Context) -> tuple[Array, Pullback]:
        """`apply` for a matrix of packed tokens, with a context from `Context.over_tokens`."""
        raise NotImplementedError

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self.check_shape(x.shape)
        offsets = np.arange(len(x) + 1) * x.shape[1]
        tokens = x.reshape(-1, self.width)
        y, pullback = self.on_tokens(tokens, Packing(offsets), ctx.over_tokens(offsets))
        return y.reshape(x.shape), lambda g: pullback(g.reshape(y.shape)).reshape(x.shape)


class Attention(_OverTokens):
    """Self-attention with `heads` heads, for rows of (tokens, width). Every token sees its row.

    `qkv` gives the queries, keys and values end to end, as `in_proj_weight` does in PyTorch's
    `MultiheadAttention`, and `projection` is its `out_proj`.
    """

    weight_init: InitialValues = initializer(default=None)
    qkv: Module = child(init=False)
    projection: Module = child(init=False)

    def __post_init__(self) -> None:
        self.qkv = _linear(self, self.width, 3 * self.width)
        self.projection = _linear(self, self.width, self.width)

    def on_tokens(self, x: Array, packing: Packing, ctx: Context) -> tuple[Array, Pullback]:
        qkv, through_qkv = ctx.call(self.qkv, x)
        operands = qkv, packing.offsets, self.heads, packing.bias
        mixed = packing.kept(transformer.attend(*operands))
        y, through_projection = ctx.call(self.projection, mixed)

        def pullback(g: Array) -> Array:
            of_qkv, of_bias = transformer.attend_gradient(*operands, through_projection(g))
            if packing.bias_gradient is not None:
                packing.bias_gradient += of_bias
            return np.asarray(through_qkv(of_qkv))

        return y, pullback


class EncoderBlock(_OverTokens):
    """BERT's block, for rows of (tokens, width): attention, and then two layers for each token.

    h = attention_norm(x + attention(x)), and y = norm(h + contract(activation(expand(h)))).

    Args:
        hidden: The width between `expand` and `contract`.
        activation: "gelu", "gelu_tanh" or "relu".
        dropout: In training, the rate for what each half adds to its input.
        eps: That of both norms.
    """

    hidden: int = config(checks.integer(1))
    activation: str = config(checks.one_of("gelu", "gelu_tanh", "relu"), default="gelu")
    dropout: float = config(checks.number(0, 1, below=True), default=0.0)
    eps: float = config(checks.number(0), default=1e-12)
    weight_init: InitialValues = initializer(default=None)
    attention: Attention = child(init=False)
    attention_norm: LayerNorm = child(init=False)
    expand: Module = child(init=False)
    contract: Module = child(init=False)
    norm: LayerNorm = child(init=False)

    def __post_init__(self) -> None:
        self.attention = Attention(self.width, self.heads, weight_init=self.weight_init)
        self.attention_norm = LayerNorm(self.width, self.eps)
        self.expand = _linear(self, self.width, self.hidden)
        self.contract = _linear(self, self.hidden, self.width)
        self.norm = LayerNorm(self.width, self.eps)

    def on_tokens(self, x: Array, packing: Packing, ctx: Context) -> tuple[Array, Pullback]:
        attended, through_attention = self.attention.on_tokens(x, packing, ctx)
        h, through_first = self._added(self.attention_norm, packing.kept(x), attended, ctx)
        wide, through_expand = ctx.call(self.expand, h)
        active, through_activation = self._activated(wide, ctx)
        narrow, through_contract = ctx.call(self.contract, active)
        y, through_second = self._added(self.norm, h, narrow, ctx)

        def pullback(g: Array) -> Array:
            of_h, of_narrow = through_second(g)
            of_h = of_h + through_expand(through_activation(through_contract(of_narrow)))
            of_x, of_attended = through_first(of_h)
            return np.asarray(of_x + through_attention(of_attended))

        return y, pullback

    def _added(self, norm: Module, x: Array, change: Array, ctx: Context) -> tuple[Array, Pullback]:
        """norm(x + dropout(change)). The pullback gives the gradients of `x` and `change`."""
        change, through_dropout = dropped(self, self.dropout, change, ctx)
        if type(norm) is LayerNorm and is_fused(norm, x, ctx):
            assert norm.weight is not None
            assert norm.bias is not None
            y = transformer.add_and_normalize(x, norm.eps, norm.weight, norm.bias, change)
            return y, no_pullback
        y, through_norm = ctx.call(norm, change + x)

        def pullback(g: Array) -> tuple[Array, Array]:
            g = through_norm(g)
            return g, through_dropout(g)

        return y, pullback

    def _activated(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        engine, with_tanh = kernels.active(), self.activation == "gelu_tanh"
        if self.activation == "relu":
            return np.maximum(x, 0), lambda g: g * (x > 0)
        may_overwrite = not ctx.has_backward_pass
        y = engine.gelu(x, True) if with_tanh else transformer.gelu(x, overwrite=may_overwrite)
        return y, lambda g: engine.gelu_gradient(x, g, with_tanh)


def is_fused(layer: Linear | LayerNorm, x: Array, ctx: Context) -> bool:
    """Whether a kernel of `kernels.transformer` can stand in for the layer."""
    is_usual = layer.bias is not None and layer.bias.dtype == x.dtype
    return is_usual and not ctx.has_backward_pass and transformer.is_compiled(x)


def dropped(owner: Module, rate: float, x: Array, ctx: Context) -> tuple[Array, Pullback]:
    """Dropout, unless `owner` is frozen: a frozen layer trains as it will predict."""
    if rate and ctx.is_training(owner) and not owner.frozen:
        return Dropout(rate).apply(x, ctx)
    return x, lambda g: g


def _linear(owner: Attention | EncoderBlock, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, weight_init=owner.weight_init, bias_init=0)
