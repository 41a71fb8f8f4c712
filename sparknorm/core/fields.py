"""The one declaration of a module's fields, from which its constructor and plumbing follow."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, overload

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.checks import Check, json_value
from sparknorm.core.initializers import Initializer, as_initializer
from sparknorm.core.signature import TensorType
from sparknorm.errors import DataError

_MOST_IDS_FROM_DATA = 100_000_000

Stored = TypeVar("Stored")
Given = TypeVar("Given")

ShapeRule: TypeAlias = Callable[[Any], Shape | None]
Initial: TypeAlias = Initializer | float | Callable[[Any], Initializer | float]


class Converted(Generic[Stored, Given]):
    """Annotates a field that takes a `Given` and holds a `Stored`, for type checkers only."""

    if TYPE_CHECKING:

        def __get__(self, module: object, owner: object) -> Stored: ...
        def __set__(self, module: object, value: Given) -> None: ...


Size: TypeAlias = Converted[int, int | None]
InitialValues: TypeAlias = Converted[Initializer | None, Any]


class Kind(Enum):
    CONFIG = "config"
    MODE = "mode"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONTENT = "content"
    CHILD = "child"
    CHILDREN = "children"
    TRANSIENT = "transient"


ARRAYS = (Kind.PARAMETER, Kind.BUFFER, Kind.CONTENT)


@dataclass(frozen=True)
class Field:
    """What one of the functions below declared. A `default` of `...` means that there is none."""

    kind: Kind
    default: Any = ...
    check: Check = json_value
    init: bool = True
    kw_only: bool = False
    alias: str | None = None
    omit_default: bool = False
    shape: ShapeRule | None = None
    initial: Initial | None = None
    measure: Callable[[Any, TensorType], int | None] | None = None
    cleared_when_drawn: bool = False

    @property
    def required(self) -> bool:
        return self.default is ...

    @cached_property
    def starting_value(self) -> Any:
        """What the field holds until it is set: the default, in the form that its check gives."""
        if self.required:
            return () if self.kind is Kind.CHILDREN else None
        if self.check is not json_value:
            with suppress(checks.ExpectedError):
                return self.check(self.default)
        return self.default


def config(
    check: Check = json_value,
    default: object = ...,
    *,
    kw_only: bool = False,
    alias: str | None = None,
    init: bool = True,
    omit_default: bool = False,
) -> Any:
    """A hyperparameter: an argument of the constructor that is saved, compared and hashed.

    Args:
        check: Converts or refuses each value. By default anything that JSON can hold passes.
        kw_only: The constructor takes it only by keyword.
        alias: Its name in the constructor, if that differs.
        init: False leaves it out of the constructor.
        omit_default: For a field added after a release, which needs a `default` for older files.
            It is saved only where it differs from that, so older models keep their fingerprints.
    """
    return Field(Kind.CONFIG, default, check, init, kw_only, alias, omit_default)


def size(axis: int | Callable[[Any], int], *, default: object = ...) -> Any:
    """The length of one axis of the input. Given as None, it is taken from the data by a fit.

    `axis` counts the batch axis as 0. It may also be a function of the module.
    """

    def measure(module: Any, x: TensorType) -> int | None:
        # A length that varies by row counts as 0, which no layer takes for its size.
        shape, index = x.with_length(0).batch_shape, axis(module) if callable(axis) else axis
        return shape[index] if -len(shape) <= index < len(shape) else None

    return Field(Kind.CONFIG, default, checks.optional(checks.integer(1)), measure=measure)


def id_count() -> Any:
    """How many ids a layer knows. Given as None, it is the largest id of a fit's data plus 1."""
    return Field(Kind.CONFIG, ..., checks.optional(checks.integer(1)), measure=_id_count_of)


def _id_count_of(module: Any, x: TensorType) -> int | None:
    if x.id_count is not None and x.id_count > _MOST_IDS_FROM_DATA:
        raise DataError(
            f"{module.label}: the ids reach {x.id_count - 1:,}, and each below that would get "
            "a vector; number them from 0, or let a TableEncoder treat the column as a category"
        )
    return x.id_count


def initializer(*, default: None = None, kw_only: Literal[True] = True) -> Any:
    """The argument `<name>_init`, with which a caller replaces a parameter's `initial`."""
    return Field(
        Kind.CONFIG,
        default,
        as_initializer,
        kw_only=kw_only,
        omit_default=True,
        cleared_when_drawn=True,
    )


@overload
def parameter(shape: ShapeRule, *, initial: Initial, init: Literal[False] = False) -> Any: ...
@overload
def parameter(
    shape: ShapeRule | None = None, *, default: object = ..., alias: str | None = None
) -> Any: ...
def parameter(
    shape: ShapeRule | None = None,
    *,
    initial: Initial | None = None,
    default: object = ...,
    alias: str | None = None,
    init: bool = True,
) -> Any:
    """A learned array, with its gradient in `grad_<name>`.

    Args:
        shape: A function of the module that gives the shape, or None where the array is absent.
        initial: A number or an initializer, or a function of the module that gives one. The
            constructor then fills the array. Without it, the constructor takes the array.
    """
    return _array(Kind.PARAMETER, shape, initial, default, alias, init)


@overload
def buffer(shape: ShapeRule, *, initial: Initial, init: Literal[False] = False) -> Any: ...
@overload
def buffer(shape: ShapeRule | None = None, *, default: object = ...) -> Any: ...
def buffer(
    shape: ShapeRule | None = None,
    *,
    initial: Initial | None = None,
    default: object = ...,
    init: bool = True,
) -> Any:
    """A float64 array that is saved and compared but not learned. See `parameter`."""
    return _array(Kind.BUFFER, shape, initial, default, None, init)


def content() -> Any:
    """The bytes of a file, held as a read-only array that clones share. Saved and compared."""
    return Field(Kind.CONTENT)


def _array(
    kind: Kind,
    shape: ShapeRule | None,
    initial: Initial | None,
    default: object,
    alias: str | None,
    init: bool,
) -> Field:
    if initial is not None and shape is None:
        raise TypeError("an array with initial values needs a shape")
    is_argument = init and initial is None
    return Field(kind, default, init=is_argument, alias=alias, shape=shape, initial=initial)


def child(*, default: object = ..., kw_only: bool = False, init: bool = True) -> Any:
    """A module within this one. Run it with `ctx.call`."""
    return Field(Kind.CHILD, default, init=init, kw_only=kw_only)


def children(*, default: object = ..., kw_only: bool = False, init: bool = True) -> Any:
    """A tuple of modules within this one."""
    return Field(Kind.CHILDREN, default, init=init, kw_only=kw_only)


def transient(*, init: Literal[False] = False) -> Any:
    """A cache: never saved, cloned or compared, and None again after `clear_state`."""
    return Field(Kind.TRANSIENT, None, init=init)


def mode(default: bool, *, init: Literal[False] = False) -> Any:
    """A switch that is saved and cloned but not compared."""
    return Field(Kind.MODE, default, checks.flag, init)


def declared_fields(cls: type) -> dict[str, Field]:
    """Every field of a class, those of its bases first."""
    return {
        name: value
        for base in reversed(cls.__mro__)
        for name, value in vars(base).items()
        if isinstance(value, Field)
    }


def fields_of(cls: type) -> dict[str, Field]:
    """`declared_fields`, kept from the first use on.

    It cannot be kept any earlier: cloudpickle creates a notebook's class before it fills it in.
    """
    found: dict[str, Field] | None = vars(cls).get("_declared_fields")
    if found is None:
        found = declared_fields(cls)
        setattr(cls, "_declared_fields", found)  # noqa: B010
    return found


def field_values(node: object, *kinds: Kind) -> dict[str, Any]:
    """What the fields of these kinds hold, by name."""
    own = vars(node)
    return {name: own[name] for name, f in fields_of(type(node)).items() if f.kind in kinds}


def arrays_of(node: object, *kinds: Kind) -> dict[str, Any]:
    """The arrays that a module itself has in fields of these kinds."""
    return {name: array for name, array in field_values(node, *kinds).items() if array is not None}


def config_of(node: object) -> dict[str, Any]:
    """The config that is saved and shown."""
    fields = fields_of(type(node))
    return {
        name: value
        for name, value in field_values(node, Kind.CONFIG).items()
        if not (fields[name].omit_default and value == fields[name].starting_value)
    }


def open_sizes(node: object) -> list[str]:
    """The names of the sizes that were given as None, and wait for data."""
    own = vars(node)
    return [name for name, f in fields_of(type(node)).items() if f.measure and own[name] is None]


def expected_shape(node: Any, field: Field) -> Shape | None:
    """The shape that an array must have. An open size counts as 0, so the array stays empty."""
    assert field.shape is not None
    if waiting := open_sizes(node):
        stand_in = object.__new__(type(node))
        vars(stand_in).update(vars(node), **dict.fromkeys(waiting, 0))
        return field.shape(stand_in)
    return field.shape(node)
