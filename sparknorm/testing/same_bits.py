"""Checks, by equality, that a module's bits do not depend on how its rows are split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from sparknorm import nn, optim
from sparknorm.arrays import FLOAT_TYPES, Array
from sparknorm.core.context import Value, arrays_in, map_arrays

# Enough to leave the first tile of every kernel, and a rest that fills no vector register.
_ROWS = 37


def _many_rows(x: Value, dtype: np.dtype[np.floating]) -> Value:
    """The sample's rows over and over, with floats moved a little so that all rows differ."""
    rng = np.random.default_rng(0)

    def repeated(array: Array) -> Array:
        rows = array[np.arange(_ROWS) % len(array)]
        if rows.dtype.kind != "f":
            return rows
        return np.asarray(rows * rng.uniform(0.99, 1.01, rows.shape), dtype)

    return map_arrays(repeated, x)


def _bits(y: Value) -> list[bytes]:
    return [array.tobytes() for array in arrays_in(y)]


def _prediction_bits(module: nn.Module, x: Value) -> None:
    """A row gives the same bits alone, in any part of a batch, and in any memory layout."""
    for dtype in FLOAT_TYPES:
        predict, batch = module.astype(dtype).compile(), _many_rows(x, dtype)
        y = predict(batch)
        for rows in (slice(0, 1), slice(1, 3), slice(3, None), slice(None, None, -1)):
            pick = itemgetter(rows)
            if _bits(predict(map_arrays(pick, batch))) != _bits(map_arrays(pick, y)):
                raise AssertionError(f"in {dtype}, a row's output depends on the other rows")
        if _bits(predict(map_arrays(np.asfortranarray, batch))) != _bits(y):
            raise AssertionError(f"in {dtype}, the output depends on the memory layout")


def _with_gains(module: nn.Module, x: Value) -> nn.Module:
    """The module behind a learned scale on each float input, which shows its input's gradient."""
    names = [f"x{index}" for index in range(len(arrays_in(x)))]
    net, reads = nn.Graph(names), []
    for name, part in zip(names, arrays_in(x), strict=True):
        if part.dtype.kind == "f" and part.ndim > 1:
            net.add(nn.Scale(part.shape[1]), name, f"scaled_{name}")
            name = f"scaled_{name}"
        reads.append(name)
    outputs = [f"y{index}" for index in range(len(arrays_in(module.predict(x))))]
    return net.add(module, reads, outputs)


@dataclass(frozen=True)
class _EveryOutput(nn.Criterion):
    """Has the gradient that pulls each output towards the row's target, and no loss to speak of."""

    def main_output(self, output: Value) -> Array:
        first: Array = arrays_in(output)[0]
        return first

    def apply(self, output: Value, target: Array) -> tuple[Array, Value]:
        return np.zeros(len(target)), map_arrays(lambda y: (y.T - target.astype(y.dtype)).T, output)


@dataclass(frozen=True)
class _KeepingTheLastBits(optim.Optimizer):
    """Moves each weight by its gradient's last bits, which a usual step would round away."""

    def update(
        self, weight: Array, gradient: Array, state: Sequence[Array], at: optim.Update
    ) -> None:
        last_bits = (gradient + 0).view(f"u{gradient.itemsize}") % 256
        weight += (self.lr * last_bits / 256).astype(weight.dtype)


def trained_fingerprint(
    module: nn.Module,
    x: Value,
    dtype: np.dtype[np.floating],
    rows: slice = slice(None),
    **options: Any,
) -> str:
    """The result of a short fit on some `rows` like x, which shows every bit of the gradients."""
    net, target = _with_gains(module, x), np.linspace(-1, 1, _ROWS)
    if not net.parameters():
        return net.fingerprint()
    batches = [batch[rows] for batch in arrays_in(_many_rows(x, dtype))]
    net = net.astype(dtype).unfreeze()
    for layer in net.modules().values():
        if layer.never_learns:
            layer.freeze()
    return optim.fit(
        net,
        tuple(batches) if net.takes_several else batches[0],
        target[rows],
        max_epochs=2,
        **{"optimizer": _KeepingTheLastBits(), "criterion": _EveryOutput(), **options},
    ).module.fingerprint()


def _training_bits(module: nn.Module, x: Value) -> None:
    """Two steps give one fingerprint on one worker and on three."""
    for dtype in FLOAT_TYPES:
        if len({trained_fingerprint(module, x, dtype, num_workers=n) for n in (1, 3)}) > 1:
            raise AssertionError(
                f"in {dtype}, training depends on the workers; give each row's gradient to "
                "ctx.accumulate_sum instead of summing the rows yourself"
            )


SAME_BITS_CHECKS: dict[str, Callable[[nn.Module, Value], None]] = {
    "prediction_bits": _prediction_bits,
    "training_bits": _training_bits,
}
