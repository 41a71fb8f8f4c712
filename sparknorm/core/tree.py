"""A tree of objects with declared fields, and its flat form: a JSON spec plus named arrays."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from sparknorm.arrays import Array, as_float
from sparknorm.core import checks
from sparknorm.core.class_names import type_name, variant_of
from sparknorm.core.fields import (
    ARRAYS,
    Field,
    Kind,
    arrays_of,
    config_of,
    expected_shape,
    field_values,
    fields_of,
)
from sparknorm.core.records import decode, encode
from sparknorm.errors import ConfigError, FormatError, ShapeError

MAX_DEPTH = 64

Spec = dict[str, Any]
N = TypeVar("N", bound="Node")

# The class of each node of a tree, by its path.
Classes: TypeAlias = Mapping[str, "type[Node]"]

# Every class of each name, the newest last.
_defined: dict[str, list[type[Node]]] = {}


class Flat(NamedTuple):
    spec: Spec
    arrays: dict[str, Array]
    classes: dict[str, type[Node]]


class Node:
    """Checks every assignment against the fields of its class."""

    name: str | None

    def __init_subclass__(cls) -> None:
        _defined.setdefault(type_name(cls), []).append(cls)

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        node = super().__new__(cls)
        vars(node).update({name: f.starting_value for name, f in fields_of(cls).items()})
        return node

    @property
    def label(self) -> str:
        """The class and name, as messages show them."""
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def validate(self) -> None:
        """Raise ConfigError where fields, each valid alone, do not fit together."""

    def __setattr__(self, name: str, value: Any) -> None:
        field = fields_of(type(self)).get(name)
        if field is not None:
            vars(self)[name] = self._converted(name, field, value)
        elif isinstance(getattr(type(self), name, None), property):
            super().__setattr__(name, value)
        else:
            raise AttributeError(
                f"{self.label} has no field {name!r}; declare it in the class, as "
                f"`{name} = nn.config()` (or parameter, buffer, child, children or transient)"
            )

    def _converted(self, name: str, field: Field, value: Any) -> Any:
        if field.kind is Kind.TRANSIENT:
            return value
        if field.kind is Kind.CONTENT:
            return self._converted_content(name, value)
        if field.kind in ARRAYS:
            return self._converted_array(name, field, value)
        if field.kind in (Kind.CONFIG, Kind.MODE):
            return checks.checked(self.label, name, field.check, value)
        members = (value,) if field.kind is Kind.CHILD else tuple(value)
        for member in members:
            if not isinstance(member, Node) and (member is not None or field.kind is Kind.CHILDREN):
                raise ConfigError(f"{self.label}: expected a module, got {member!r:.80}")
        return value if field.kind is Kind.CHILD else members

    def _converted_content(self, name: str, value: Any) -> Array:
        if isinstance(value, np.ndarray) and (value.dtype, value.ndim) == (np.uint8, 1):
            if not value.flags.writeable:
                return value
            value = value.tobytes()
        if not isinstance(value, bytes):
            raise ConfigError(f"{self.label}: {name} must be bytes, got {value!r:.80}")
        return np.frombuffer(value, np.uint8)

    def _converted_array(self, name: str, field: Field, value: Any) -> Array | None:
        """A copy, in the float type that the field already has."""
        shape = None if value is None else np.shape(value)
        if field.shape is not None and (expected := expected_shape(self, field)) != shape:
            wanted = "be absent" if expected is None else f"have shape {expected}"
            raise ShapeError(f"{self.label}: {name} must {wanted}, got {shape}")
        if value is None:
            return None
        array, before = as_float(value), vars(self)[name]
        if array is before:  # As after `layer.weight *= 2`. Others may hold views of it.
            return np.asarray(array)
        dtype = (
            np.float64 if field.kind is Kind.BUFFER else (array if before is None else before).dtype
        )
        return np.array(array, dtype, order="C")


def children_of(node: Node) -> Iterator[tuple[str, Any]]:
    """The nodes directly within one, each with its part of the path."""
    for name, value in field_values(node, Kind.CHILD, Kind.CHILDREN).items():
        if isinstance(value, tuple):
            yield from ((_member_key(name, i), member) for i, member in enumerate(value))
        elif value is not None:
            yield name, value


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _member_key(field: str, index: int) -> str:
    return str(index) if field == "layers" else f"{field}.{index}"


def flatten(
    root: Node,
    *,
    modes: bool = True,
    content: bool = True,
    substitutes: Mapping[int, Node] | None = None,
) -> Flat:
    """The spec and the arrays, which are not copied. A node met twice is written once.

    Without `modes` the spec holds what equality compares. Without `content` it also lacks names
    and arrays, and holds what the hash covers. `substitutes` replace nodes, by their `id`.
    """
    flat = Flat({}, {}, {})
    paths: dict[int, str] = {}

    def visit(node: Node, path: str, depth: int) -> Spec:
        node = substitutes.get(id(node), node) if substitutes else node
        if id(node) in paths:
            return {"same_as": paths[id(node)]}
        if depth > MAX_DEPTH:
            raise ConfigError(f"modules are nested more than {MAX_DEPTH} deep")
        paths[id(node)] = path
        flat.classes[path] = type(node)
        spec: Spec = {"type": type_name(type(node)), "config": encode(config_of(node))}
        if variant := variant_of(type(node)):
            spec["variant"] = variant
        if modes:
            spec["mode"] = field_values(node, Kind.MODE)
        if content:
            flat.arrays.update({join(path, k): v for k, v in arrays_of(node, *ARRAYS).items()})
        else:
            del spec["config"]["name"]
        for name, value in field_values(node, Kind.CHILD, Kind.CHILDREN).items():
            if isinstance(value, tuple):
                spec.setdefault("children", {})[name] = [
                    visit(member, join(path, _member_key(name, i)), depth + 1)
                    for i, member in enumerate(value)
                ]
            elif value is not None:
                spec.setdefault("children", {})[name] = visit(value, join(path, name), depth + 1)
        return spec

    flat.spec.update(visit(root, "", 0))
    return flat


def unflatten(spec: Spec, arrays: Mapping[str, Array], classes: Classes | None = None) -> Any:
    """Rebuild a tree with copies of the arrays. Only classes already defined can be named."""
    built: dict[str, Node] = {}
    unused = set(arrays)

    def visit(spec: Spec, path: str, depth: int) -> Node:
        if "same_as" in spec:
            return built[spec["same_as"]]
        if depth > MAX_DEPTH:
            raise FormatError(f"modules are nested more than {MAX_DEPTH} deep")
        spec = _migrated(spec)
        cls = _class_for(spec, (classes or {}).get(path))
        node, fields = cls.__new__(cls), fields_of(cls)
        values = {**decode(spec["config"]), **spec.get("mode", {})}
        for name, value in spec.get("children", {}).items():
            if isinstance(value, list):
                keys = (join(path, _member_key(name, i)) for i in range(len(value)))
                values[name] = [
                    visit(item, key, depth + 1) for item, key in zip(value, keys, strict=True)
                ]
            else:
                values[name] = visit(value, join(path, name), depth + 1)
        for name in values.keys() - {k for k, f in fields.items() if f.kind is not Kind.TRANSIENT}:
            raise FormatError(f"{cls.__name__} has no field {name!r}")
        # The shapes of arrays follow from the config, so they come last.
        for name, field in sorted(fields.items(), key=lambda item: item[1].kind in ARRAYS):
            if field.kind in ARRAYS:
                setattr(node, name, arrays.get(join(path, name)))
                unused.discard(join(path, name))
            elif name in values:
                setattr(node, name, values[name])
            elif field.required and field.kind is Kind.CONFIG:
                raise FormatError(f"{cls.__name__} lacks its field {name!r}")
        node.validate()
        built[path] = node
        return node

    root = visit(spec, "", 0)
    if unused:
        raise FormatError(f"no module owns the array {min(unused)!r}")
    return root


def _migrated(spec: Spec) -> Spec:
    """Files of 0.2 tell a TableEncoder from its stand-in by a mode, and later ones by the class."""
    if spec["type"] != "TableEncoder" or "mode" not in spec:
        return spec
    mode = dict(spec["mode"])
    name = "CodeEncoder" if mode.pop("takes_codes", False) else "TableEncoder"
    return spec | {"type": name, "mode": mode}


def substituted(root: N, old: Node, new: Node) -> N:
    """A copy of `root` that has a copy of `new` wherever it had `old`."""
    copy: N = unflatten(*flatten(root, substitutes={id(old): new}))
    return copy


def recast(node: Node, cls: type[N]) -> N:
    """A node of another class with the same fields. It shares the values of `node`."""
    other = cls.__new__(cls)
    vars(other).update(field_values(node, *(kind for kind in Kind if kind is not Kind.TRANSIENT)))
    return other


def _class_for(spec: Spec, known: type[Node] | None) -> type[Node]:
    """`known` if it has the spec's name, or else the newest class that fits the spec."""
    name, variant = spec["type"], spec.get("variant")
    if known is not None and type_name(known) == name:
        return known
    for cls in reversed(_defined.get(name, ())):
        if variant in (None, variant_of(cls)):
            return cls
    raise FormatError(
        f"unknown module class {name!r}{f' with {variant}' if variant else ''}: define or import "
        "it first if it is your own, or else upgrade sparknorm"
    )


def check_distinct_names(classes: Classes) -> None:
    """Refuse a tree whose file could not tell two of its classes apart."""
    names = Counter((type_name(cls), variant_of(cls)) for cls in set(classes.values()))
    for (name, _), count in names.items():
        if count > 1:
            raise ConfigError(
                f"{count} different classes are named {name!r}, so a saved net would load as "
                "another; give each its own name"
            )


def canonical(spec: Spec) -> str:
    return json.dumps(spec, sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(header: str, arrays: Mapping[str, Array]) -> str:
    """SHA-256 of a text and of arrays with their names, types and shapes."""
    total = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"\n{name} {array.dtype.name} {array.shape}\n".encode())
        total.update(np.ascontiguousarray(array).data)
    return total.hexdigest()
