"""The base of every module: its fields, its claims about its maths, and its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
from numpy.typing import DTypeLike

from sparknorm import kernels
from sparknorm.arrays import FLOAT_TYPES, Array, Shape
from sparknorm.core import checks, fields, tree
from sparknorm.core.constructor import constructor_for, is_generated
from sparknorm.core.context import (
    Context,
    InferenceContext,
    Pullback,
    Refs,
    Value,
    applied,
    arrays_in,
    map_arrays,
)
from sparknorm.core.fields import Kind, arrays_of, config, field_values, fields_of, mode, transient
from sparknorm.core.signature import FLOAT, INTEGER, Meaning, TensorType
from sparknorm.errors import ConfigError
from sparknorm.internal import internal
from sparknorm.plan import Instructions

# What a layer says about its `apply`. A subclass with other maths must not inherit these.
_CLAIMS_ABOUT_APPLY = (
    "output_type",
    "output_count",
    "output_meaning",
    "inference_instructions",
    "keeps_shape",
    "works_value_by_value",
    "moves_values",
    "only_wires_children",
    "row_parameters",
)


@dataclass_transform(
    eq_default=False,
    field_specifiers=(
        fields.config,
        fields.size,
        fields.id_count,
        fields.initializer,
        fields.parameter,
        fields.buffer,
        fields.content,
        fields.child,
        fields.children,
        fields.transient,
        fields.mode,
    ),
)
class _Declarative(tree.Node):
    """Gives each class a constructor from its fields, unless it has or inherits a written one."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        inherited: object = cls.__init__
        if "__init__" not in vars(cls) and (
            inherited is object.__init__ or is_generated(inherited)
        ):
            cls.__init__ = constructor_for(cls)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        """Runs in a constructor that comes from the fields, before arrays get their values."""


class Layer(_Declarative):
    """What a module declares and holds. The graph, its types and its plans are built on this.

    `Module` adds the methods that run those, and is the class to derive from.
    """

    # True for a layer whose output has the shape of its input.
    keeps_shape: ClassVar[bool] = False
    # True for a layer whose inference makes each output from the input in that place alone.
    works_value_by_value: ClassVar[bool] = False
    # True for a layer that only selects or rearranges values, of whatever kind.
    moves_values: ClassVar[bool] = False
    # True for a container whose `apply` and pullback do nothing but pass values between children.
    only_wires_children: ClassVar[bool] = False
    # True for a layer that only infers, and does so alike in every mode.
    never_learns: ClassVar[bool] = False
    # False for a layer whose `input_type` has free lengths, which must agree within each batch.
    takes_mixed_lengths: ClassVar[bool] = True
    # Tables whose gradients go to `ctx.accumulate_rows`. A step updates only the rows it used.
    row_parameters: ClassVar[tuple[str, ...]] = ()

    name: str | None = config(checks.optional(checks.text), default=None, kw_only=True)
    multipliers: Mapping[str, tuple[float, float]] = config(
        checks.mapping(checks.sequence(checks.number(0), 2)), default={}, init=False
    )
    # On a classifier as a whole: the name of each class, in the order of its outputs.
    class_names: tuple[Any, ...] | None = config(
        checks.optional(checks.sequence(checks.class_name)),
        default=None,
        init=False,
        omit_default=True,
    )
    is_training: bool = mode(True)
    frozen: bool = mode(False)
    output: Value = transient()
    grad_input: Value = transient()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        versions = [base for base in cls.__mro__ if "apply" in vars(base) and base is not Layer]
        for claim in _CLAIMS_ABOUT_APPLY if len(versions) > 1 else ():
            nearest = next(base for base in cls.__mro__ if vars(base).keys() & {claim, "apply"})
            if claim not in vars(nearest):
                setattr(cls, claim, vars(Layer)[claim])

    # What a layer implements. Only `apply` is required.

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        """The output, and a function from its gradient to the input's.

        Neither may write to the module or to its argument. Parameter gradients go to
        `ctx.accumulate_sum` or `ctx.accumulate`, and changes of state to `ctx.defer`.
        """
        raise NotImplementedError(f"{self.label} must implement apply(x, ctx)")

    @property
    def takes_several(self) -> bool:
        """Whether the input may be a tuple of arrays."""
        return False

    @property
    def input_names(self) -> tuple[str, ...] | None:
        """The names of the inputs, in the order of the tuple that the layer gets, if it has any."""
        return None

    @property
    def input_type(self) -> TensorType | tuple[TensorType | None, ...] | None:
        """What the layer takes, if not floats of one shape. For several inputs, a tuple."""
        return None

    @property
    def output_count(self) -> int:
        """The length of the tuple that the layer gives, or 1 for a single tensor."""
        return 1

    def check_shape(self, shape: Shape) -> None:
        """For a layer that `keeps_shape`: raise ShapeError if such a batch does not suit it."""

    def output_type(self, x: Value) -> Value:
        """The `TensorType` of the output for that of the input, or a ShapeError.

        A layer that neither `keeps_shape` nor overrides this is run on no rows to find out.
        """
        if not self.keeps_shape:
            return on_no_rows(self, x, InferenceContext())
        if x.kind in (FLOAT, INTEGER):
            self.check_shape(x.batch_shape)
        return x

    def output_meaning(self, given: Meaning) -> Meaning:
        """Whether the output holds scores or probabilities, where the input holds `given`."""
        if self.moves_values:
            return given
        return Meaning.SCORES if given is Meaning.SCORES or self.parameters() else Meaning.UNCLEAR

    @internal
    def inference_instructions(self) -> Instructions:
        """The functions that do this layer's inference, one after the other, for a plan to fuse."""
        return [lambda x: applied(self, x, InferenceContext())[0]]

    # What the graph reads.

    @property
    def has_type_rule(self) -> bool:
        return self.keeps_shape or type(self).output_type is not Layer.output_type

    @internal
    def wanted_types(self, inputs: Refs) -> Iterator[tuple[int, TensorType]]:
        """Each of the values `inputs` for which `input_type` asks a type, with that type."""
        if (wanted := self.input_type) is not None:
            if isinstance(inputs, dict) and inputs.keys() == set(self.input_names or ()):
                inputs = tuple(inputs[name] for name in self.input_names or ())
            pairs = zip(arrays_in(inputs), arrays_in(wanted), strict=False)
            yield from ((value, kind) for value, kind in pairs if kind is not None)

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
            vars(module).update(dict.fromkeys(field_values(module, Kind.TRANSIENT)))
        return self

    clearState = clear_state  # noqa: N815

    # Parameters.

    def modules(self) -> dict[str, Layer]:
        """This module (at "") and all within it by path, such as "0.2". Each appears once."""
        found: dict[int, tuple[str, Layer]] = {}

        def visit(path: str, module: Layer) -> None:
            if id(module) not in found:
                found[id(module)] = (path, module)
                for key, member in tree.children_of(module):
                    visit(tree.join(path, key), member)

        visit("", self)
        return dict(found.values())

    @internal
    def parameter_slots(self) -> Iterator[tuple[str, Layer, str]]:
        """For each parameter: its path, the layer that owns it, and its field there."""
        for path, module in self.modules().items():
            for name in arrays_of(module, Kind.PARAMETER):
                yield tree.join(path, name), module, name

    def parameters(self) -> dict[str, Array]:
        """The writable parameters by path, such as "0.weight"."""
        return {path: getattr(module, name) for path, module, name in self.parameter_slots()}

    def gradients(self) -> dict[str, Array]:
        """The accumulated gradients, under the keys of `parameters`."""
        return {path: module.gradient(name) for path, module, name in self.parameter_slots()}

    def gradient(self, name: str) -> Array:
        """The accumulated gradient of one of this layer's own parameters: `grad_<name>`."""
        own = vars(self)
        if f"grad_{name}" not in own:
            own[f"grad_{name}"] = np.zeros_like(own[name])
        return np.asarray(own[f"grad_{name}"])

    @internal
    def move_parameter(self, name: str, values: Array, gradient: Array) -> None:
        """Keep a parameter and its gradient in these arrays, which the caller owns, from now on."""
        values[...] = vars(self)[name]
        vars(self).update({name: values, f"grad_{name}": gradient})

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
        slots = list(self.parameter_slots())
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
        for _, module, name in copy.parameter_slots():
            vars(module)[name] = vars(module)[name].astype(dtype, copy=False)
        return copy

    def fingerprint(self) -> str:
        """A SHA-256 of everything that `==` compares."""
        spec, arrays, _ = tree.flatten(self, modes=False)
        return tree.digest(tree.canonical(spec), arrays)

    @internal
    def sources_of_children(self, source: str) -> Iterator[str]:
        """What each child reads, for `describe`, where this module reads `source`."""
        return repeat(source)

    @internal
    def further_description(self) -> dict[str, Any]:
        """Entries that `describe` adds to those that follow from the fields."""
        return {}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layer):
            return NotImplemented
        mine, theirs = tree.flatten(self, modes=False), tree.flatten(other, modes=False)
        return (
            tree.canonical(mine.spec) == tree.canonical(theirs.spec)
            and mine.classes == theirs.classes
            and mine.arrays.keys() == theirs.arrays.keys()
            and all(array.dtype == theirs.arrays[key].dtype for key, array in mine.arrays.items())
            and same_values(mine.arrays, theirs.arrays)
        )

    def __hash__(self) -> int:
        return hash(tree.canonical(tree.flatten(self, modes=False, content=False).spec))

    def __reduce__(self) -> tuple[Any, ...]:
        return tree.unflatten, tuple(tree.flatten(self))


def on_no_rows(module: Layer, x: Value, ctx: InferenceContext) -> Value:
    """The output type of a layer that has no rule for it, found by running it on no rows."""
    # The compiled kernels would first have to be loaded, for no work.
    with kernels.engine("numpy"):
        y = ctx.call(module, map_arrays(TensorType.no_rows, x))[0]

    def type_of(batch: Value) -> TensorType:
        found = TensorType.of(batch)
        return found if batch.dtype.kind in "OUS" else found.reshaped(batch.shape)

    return map_arrays(type_of, y)


def same_values(first: Value, second: Value) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        second = {key: second.get(key) for key in first}
    left, right = arrays_in(first), arrays_in(second)
    return len(left) == len(right) and all(
        a is b or (b is not None and _same_array(a, b)) for a, b in zip(left, right, strict=True)
    )


def _same_array(first: Array, second: Array) -> bool:
    if object in (first.dtype, second.dtype):
        return len(first) == len(second) and all(map(np.array_equal, first, second))
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
