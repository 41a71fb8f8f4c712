"""BigDL's stateful life cycle, built once on each layer's stateless `apply`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sparknorm.arrays import as_float
from sparknorm.collective import ALONE, Collective
from sparknorm.core import description, type_inference
from sparknorm.core.context import (
    Pullback,
    RecordingContext,
    Value,
)
from sparknorm.core.fields import transient
from sparknorm.core.inference import Predictor, as_inputs, require_sizes
from sparknorm.core.layer import Layer, same_values
from sparknorm.core.signature import Signature
from sparknorm.core.snapshot import Snapshot
from sparknorm.core.tensor_file import model_bytes
from sparknorm.core.type_inference import InputTypes
from sparknorm.errors import ShapeError, StateError
from sparknorm.files import PathLike, write_atomically


class Module(Layer):
    """A layer, or a container of layers.

    A subclass declares its fields and implements `apply`. The constructor, equality, hashing,
    repr, `describe`, cloning, pickling and saving follow from the fields. Modules start in
    training mode.

    `==` compares class, name, config, parameters and buffers exactly. `hash` covers class and
    config only, so a module keeps its place in a dict while it trains.
    """

    _last_call: tuple[Value, Value, Pullback] | None = transient()
    _kept_plan: tuple[Snapshot, Predictor] | None = transient()

    if TYPE_CHECKING:  # What a module contains are modules.

        def modules(self) -> dict[str, Module]: ...  # type: ignore[override]

    def signature(self, input_shape: InputTypes | None = None) -> Signature:
        """The names and types of the inputs and outputs.

        `input_shape` is the shape or the `TensorType` of one row; for several inputs a list of
        those, or a dict. Without it the result has the shapes that the layers themselves tell.
        """
        return type_inference.signature_of(self, input_shape)

    def sized(self, input_shape: InputTypes, seed: int = 0) -> Self:
        """A copy in which each size given as None suits such rows. A fit does this by itself.

        The weights of those layers are drawn now, and follow from `seed`.
        """
        copy, inputs = self.clone(), type_inference.named_inputs(self, input_shape)
        type_inference.sized(copy, type_inference.in_form_for(self, inputs.values()), seed)
        return copy

    def forward(self, x: Value, collective: Collective = ALONE) -> Value:
        """Run in the current mode, and keep what `backward` needs.

        With a `collective`, `x` is one shard of a batch and batch norm spans all of them.
        """
        for layer in self.modules().values():
            require_sizes(layer)
        x = as_inputs(self, x)
        ctx = RecordingContext(collective)
        y, pullback = ctx.call(self, x)
        ctx.commit()
        self._last_call = (x, y, pullback)
        return y

    def backward(self, x: Value, grad_output: Value) -> Value:
        """Return the gradient of the last `forward`'s input, and add to those of the parameters."""
        if self._last_call is None:
            raise StateError(f"{self.label}: call forward before backward")
        seen, y, pullback = self._last_call
        if not same_values(seen, as_inputs(self, x)):
            raise StateError(f"{self.label}: backward needs the input of the last forward")
        return pullback(self._gradient_like(y, grad_output))

    def _gradient_like(self, y: Value, g: Value) -> Value:
        if isinstance(y, dict):
            if not isinstance(g, dict) or g.keys() - y.keys():
                raise ShapeError(f"{self.label}: the gradient must be a dict of {', '.join(y)}")
            return {name: self._gradient_like(y[name], part) for name, part in g.items()}
        if isinstance(y, tuple):
            return tuple(self._gradient_like(*both) for both in zip(y, g, strict=True))
        if np.shape(g) != y.shape:
            raise ShapeError(
                f"{self.label}: the gradient has shape {np.shape(g)}, but the output {y.shape}"
            )
        return as_float(g).astype(y.dtype, copy=False)

    def predict(self, x: Value) -> Value:
        """Inference with stored statistics, from a fused plan. Threads may call it at once.

        It keeps no activations. A small net keeps its plan until a field changes; for many calls
        to a large one, use `compile`.
        """
        kept = self._kept_plan
        if kept is None or not kept[0].still_holds():
            snapshot = Snapshot(self.modules().values())
            kept = self._kept_plan = snapshot, Predictor(self, keeps_plans=snapshot.is_small)
        return kept[1](x)

    def compile(self) -> Callable[[Value], Value]:
        """`predict` for the weights as they are now, with the plan built once."""
        return Predictor(self.clone())

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `sparknorm.load`, atomically, to a path or a URI."""
        write_atomically(path, model_bytes(self))

    def describe(self) -> dict[str, Any]:
        """A JSON-ready account of the type, name, input, config and arrays of every layer."""
        return description.describe(self, "input")

    def __repr__(self) -> str:
        return description.text_of(self)
