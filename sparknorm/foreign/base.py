"""What the inference-only layers share."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback, Value, arrays_in, unread_gradient
from sparknorm.core.fields import Kind, arrays_of, mode
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType, object_array
from sparknorm.errors import ConfigError, StateError


def imported(package: str, extra: str, purpose: str) -> Any:
    """An optional package, or an error that names the extra which brings it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs {error.name or package}: pip install 'sparknorm[{extra}]'"
        ) from error


class InferenceOnly(Module):
    """A layer with nothing to learn and no backward pass. A fit runs it once for each row."""

    never_learns = True

    def infer(self, x: Value, ctx: Context) -> Value:
        raise NotImplementedError

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        def pullback(g: Value) -> Value:
            if ctx.wants_gradient(x) and any(part.dtype.kind == "f" for part in arrays_in(x)):
                raise StateError(
                    f"{self.label} passes no gradient back, so freeze the layers before it"
                )
            return unread_gradient(x)

        return self.infer(x, ctx), pullback


class Wrapped(InferenceOnly):
    """A layer that holds a model's file, and weights that no fit can change.

    It notes a call of `unfreeze`, so that a fit can refuse it. `frozen` cannot tell, because it is
    also false for a layer that was never frozen.
    """

    was_unfrozen: bool = mode(False)

    def __setattr__(self, attribute: str, value: Any) -> None:
        super().__setattr__(attribute, value)
        # Loading sets `frozen` too, but before the layer has its file.
        if attribute == "frozen" and arrays_of(self, Kind.CONTENT):
            self.was_unfrozen = not value


def chunks(count: int, most: int) -> Iterator[slice]:
    """Runs of nearly equal length that cover `count` rows, with at most `most` in each."""
    parts = -(-count // max(most, 1))
    return (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))


def joined(batches: Sequence[Array], kind: TensorType) -> Array:
    """One batch of this type. It has an item for each row if their shapes differ."""
    if not batches:
        return kind.no_rows()
    if len({batch.shape[1:] for batch in batches}) == 1 or kind.kind not in (FLOAT, INTEGER):
        return np.concatenate(batches)
    return object_array([row for batch in batches for row in batch])
