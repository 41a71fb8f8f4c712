"""BigDL's stateful life cycle, built once on each layer's stateless `apply`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from sparknorm.arrays import FLOAT_TYPES, Array, as_float
from sparknorm.collective import ALONE, Collective
from sparknorm.core import checks, tensor_file, tree
from sparknorm.core.context import (
    Context,
    InferenceContext,
    Pullback,
    RecordingContext,
    Value,
    arrays_in,
    map_arrays,
)
from sparknorm.core.fields import Kind, config, fields_of, mode, transient
from sparknorm.core.records import encode
from sparknorm.core.snapshot import Snapshot
from sparknorm.errors import ConfigError, ShapeError, StateError
from sparknorm.files import PathLike, write_atomically
from sparknorm.plan import Plan, PlanBuilder, Slot


class Module(tree.Node):
    """A layer, or a container of layers.

    A subclass declares its fields and implements `apply`. Equality, hashing, repr, `describe`,
    cloning, pickling and saving follow from the fields. Modules start in training mode.

    `==` compares class, name, config, parameters and buffers exactly. `hash` covers class and
    config only, so a module keeps its place in a dict while it trains.
    """

    name: str | None = config(checks.optional(checks.text), None)
    multipliers: Mapping[str, tuple[float, float]] = config(
        checks.mapping(checks.sequence(checks.number(0), 2)), {}
    )
    is_training: bool = mode(True)
    frozen: bool = mode(False)
    output: Value = transient()
    grad_input: Value = transient()
    _last_call: tuple[Value, Value, Pullback] | None = transient()
    _kept_plan: tuple[Snapshot, Callable[[Value], Value]] | None = transient()

    def __init__(self, *, name: str | None = None) -> None:
        self.name = name

    # What a layer implements.

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        """The output, and a function from its gradient to the input's.

        Neither may write to the module or to its argument. Parameter gradients go to
        `ctx.accumulate`, and changes of state to `ctx.defer`.
        """
        raise NotImplementedError(f"{self.label} must implement apply(x, ctx)")

    @property
    def takes_several(self) -> bool:
        """Whether the input may be a tuple of arrays."""
        return False

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        """Add this layer's inference to a plan. Layers that can be fused override this."""
        return plan.add(lambda value: self.apply(value, InferenceContext())[0], x)

    def _lowered(self, plan: PlanBuilder, x: Slot) -> Slot:
        # A subclass with its own `apply` must not inherit the shortcut for its parent's maths.
        owner = next(c for c in type(self).__mro__ if vars(c).keys() & {"apply", "_lower"})
        return self._lower(plan, x) if "_lower" in vars(owner) else Module._lower(self, plan, x)

    # Running.

    def forward(self, x: Value, collective: Collective = ALONE) -> Value:
        """Run in the current mode, and keep what `backward` needs.

        With a `collective`, `x` is one shard of a batch and batch norm spans all of them.
        """
        x = _as_value(x, self.takes_several)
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
        if not _same_values(seen, _as_value(x, self.takes_several)):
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
            kept = Snapshot(self.modules().values()), self._predictor()
            self._kept_plan = kept if kept[0].is_small else None
        return kept[1](x)

    def compile(self) -> Callable[[Value], Value]:
        """`predict` for the weights as they are now, with the plan built once."""
        return self.clone()._predictor()

    def _plan(self) -> Plan:
        builder = PlanBuilder()
        return builder.build(self._lowered(builder, builder.INPUT))

    def _predictor(self) -> Callable[[Value], Value]:
        plan, several = self._plan(), self.takes_several
        return lambda x: map_arrays(np.ascontiguousarray, plan(_as_value(x, several)))

    # Life cycle.

    def training(self) -> Self:
        return self._set_everywhere("is_training", True)

    def evaluate(self) -> Self:
        return self._set_everywhere("is_training", False)

    def freeze(self) -> Self:
        """Stop parameters and running statistics from changing. Gradients still pass through."""
        return self._set_everywhere("frozen", True)

    def unfreeze(self) -> Self:
        return self._set_everywhere("frozen", False)

    def _set_everywhere(self, name: str, value: bool) -> Self:
        for module in self.modules().values():
            setattr(module, name, value)
        return self

    def zero_grad(self) -> Self:
        for gradient in self.gradients().values():
            gradient.fill(0)
        return self

    def clear_state(self) -> Self:
        """Let go of cached inputs and outputs. The arrays themselves and the gradients stay."""
        for module in self.modules().values():
            vars(module).update(dict.fromkeys(module._values(Kind.TRANSIENT)))
        return self

    clearState = clear_state  # noqa: N815

    # Parameters.

    def modules(self) -> dict[str, Module]:
        """This module (at "") and all within it by path, such as "0.2". Each appears once."""
        found: dict[int, tuple[str, Module]] = {}

        def visit(path: str, module: Module) -> None:
            if id(module) not in found:
                found[id(module)] = (path, module)
                for key, member in module._children():
                    visit(tree.join(path, key), member)

        visit("", self)
        return dict(found.values())

    def _parameter_slots(self) -> Iterator[tuple[str, Module, str]]:
        for path, module in self.modules().items():
            for name in module._arrays(Kind.PARAMETER):
                yield tree.join(path, name), module, name

    def parameters(self) -> dict[str, Array]:
        """The writable parameters by path, such as "0.weight"."""
        return {path: getattr(module, name) for path, module, name in self._parameter_slots()}

    def gradients(self) -> dict[str, Array]:
        """The accumulated gradients, under the keys of `parameters`."""
        return {path: module.gradient(name) for path, module, name in self._parameter_slots()}

    def gradient(self, name: str) -> Array:
        """The accumulated gradient of one of this layer's own parameters: `grad_<name>`."""
        own = vars(self)
        if f"grad_{name}" not in own:
            own[f"grad_{name}"] = np.zeros_like(own[name])
        return np.asarray(own[f"grad_{name}"])

    def _parameter_of(self, attribute: str) -> str | None:
        name = attribute.removeprefix("grad_")
        field = fields_of(type(self)).get(name) if name != attribute else None
        return name if field is not None and field.kind is Kind.PARAMETER else None

    def __getattr__(self, attribute: str) -> Any:
        if (name := self._parameter_of(attribute)) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {attribute!r}")
        return None if vars(self)[name] is None else self.gradient(name)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if (name := self._parameter_of(attribute)) is None:
            super().__setattr__(attribute, value)
        else:
            self.gradient(name)[...] = value

    def set_multipliers(self, *names: str, lr_mult: float = 1.0, decay_mult: float = 1.0) -> Self:
        """Scale the learning rate and weight decay of the named parameters, or of all.

        A name is a path, such as "0.weight", or a field, such as "bias" for every bias.
        """
        slots = list(self._parameter_slots())
        known = [key for path, _, name in slots for key in (path, name)]
        for name in set(names).difference(known):
            raise ConfigError(
                f"{self.label}: no parameter {name!r}; {checks.suggestion(name, known)}"
            )
        for path, module, name in slots:
            if not names or path in names or name in names:
                merged = {**module.multipliers, name: (lr_mult, decay_mult)}
                module.multipliers = {key: both for key, both in merged.items() if both != (1, 1)}
        return self

    # Derived from the fields.

    def clone(self) -> Self:
        """An equal, independent module in the same mode, without gradients or cached outputs."""
        copy: Self = tree.unflatten(*tree.flatten(self))
        return copy

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy with float32 or float64 parameters. Running statistics stay float64."""
        if np.dtype(dtype) not in FLOAT_TYPES:
            raise ConfigError(f"parameters are float32 or float64, not {np.dtype(dtype)}")
        copy = self.clone()
        for _, module, name in copy._parameter_slots():
            vars(module)[name] = vars(module)[name].astype(dtype, copy=False)
        return copy

    def fingerprint(self) -> str:
        """A SHA-256 of everything that `==` compares."""
        spec, arrays, _ = tree.flatten(self, modes=False)
        return tree.digest(tree.canonical(spec), arrays)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `sparknorm.load`, atomically."""
        write_atomically(path, to_bytes(self))

    def describe(self) -> dict[str, Any]:
        """A JSON-ready account of the type, name, input, config and arrays of every layer."""
        return self._describe("input")

    def _describe(self, source: str) -> dict[str, Any]:
        account: dict[str, Any] = {"type": type(self).__name__, "name": self.name, "input": source}
        account |= encode(self._shown_config())
        if arrays := self._arrays(Kind.PARAMETER, Kind.BUFFER):
            account["arrays"] = {name: list(array.shape) for name, array in arrays.items()}
        if members := self._describe_children(source):
            account["layers"] = members
        return account

    def _describe_children(self, source: str) -> list[dict[str, Any]]:
        return [member._describe(source) for _, member in self._children()]

    def _shown_config(self) -> dict[str, Any]:
        values = self._values(Kind.CONFIG)
        common = {key: values.pop(key) for key in ("multipliers", "name")}
        return values | {key: value for key, value in common.items() if value}

    def __repr__(self) -> str:
        fields = fields_of(type(self))
        parts = [repr(member) for _, member in self._children()]
        nested = bool(parts)
        for name, value in self._shown_config().items():
            if fields[name].required or value != fields[name].default:
                parts.append(f"{name}={value!r}")
        if not nested:
            return f"{type(self).__name__}({', '.join(parts)})"
        body = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
        return f"{type(self).__name__}({body}\n)"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Module):
            return NotImplemented
        mine, theirs = tree.flatten(self, modes=False), tree.flatten(other, modes=False)
        return (
            tree.canonical(mine.spec) == tree.canonical(theirs.spec)
            and mine.arrays.keys() == theirs.arrays.keys()
            and all(array.dtype == theirs.arrays[key].dtype for key, array in mine.arrays.items())
            and _same_values(mine.arrays, theirs.arrays)
        )

    def __hash__(self) -> int:
        return hash(tree.canonical(tree.flatten(self, modes=False, content=False).spec))

    def __reduce__(self) -> tuple[Any, ...]:
        return tree.unflatten, tuple(tree.flatten(self))


def to_bytes(module: Module, **notes: object) -> bytes:
    """A model file. `notes` are further JSON entries of its header."""
    spec, arrays, _ = tree.flatten(module)
    return tensor_file.dump("model", {"module": spec, **notes}, arrays)


@contextmanager
def opened(
    content: bytes, source: object, classes: Mapping[str, type[tree.Node]] | None = None
) -> Iterator[tuple[Module, dict[str, Any]]]:
    """The module and the header of a model file. Trouble with either is a FormatError."""
    with tensor_file.parsed("model", content, source) as (header, arrays):
        yield tree.unflatten(header["module"], arrays, classes), header


def from_bytes(
    content: bytes, source: object, classes: Mapping[str, type[tree.Node]] | None = None
) -> Module:
    with opened(content, source, classes) as (module, _):
        return module


def load(path: PathLike) -> Module:
    """Read a file written by `Module.save`. It imports nothing and runs no code from the file."""
    return from_bytes(Path(path).read_bytes(), path)


def _as_value(x: Value, several: bool) -> Value:
    if several and isinstance(x, list | tuple | dict):
        return map_arrays(
            lambda part: _as_value(part, False), x if isinstance(x, dict) else tuple(x)
        )
    array = as_float(x)
    if array.ndim == 0:
        raise ShapeError("expected an array with at least one axis, got a single number")
    return array


def _same_values(first: Value, second: Value) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        second = {key: second.get(key) for key in first}
    left, right = arrays_in(first), arrays_in(second)
    return len(left) == len(right) and all(
        a is b or (b is not None and np.array_equal(a, b, equal_nan=True))
        for a, b in zip(left, right, strict=True)
    )
