"""Which columns feed a net, and how they are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.records import Record, setting
from sparknorm.core.signature import FLOAT, TABLE, TensorType
from sparknorm.core.type_inference import named_inputs, table_columns, unsized_layers
from sparknorm.errors import ConfigError
from sparknorm.foreign.image_options import ImageOptions
from sparknorm.frames.reader import ColumnSpec

# One column or a list of scalar columns, or such for each input of a net, by its name.
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]

HANDLE_INVALID = checks.one_of("error", "skip", "keep")
IMAGE = checks.optional(ImageOptions.parse)
ANY_FLOATS = TensorType()


def column_names(value: object) -> tuple[str, ...]:
    """The check of one column's name, or of a list of names."""
    return tuple(checks.sequence(checks.text)([value] if isinstance(value, str) else value))


def input_map(value: object) -> object:
    """The check of the columns of each of a net's inputs."""
    checked = checks.mapping(column_names)(value)
    return {name: names[0] if len(names) == 1 else list(names) for name, names in checked.items()}


def _columns(value: object) -> object:
    return (checks.mapping(column_names) if isinstance(value, Mapping) else column_names)(value)


@dataclass(frozen=True)
class Inputs(Record):
    """The columns that a model reads.

    Args:
        columns: One column or several scalar ones, or a dict with those of each input. None
            leaves it to the net: one that takes a table knows its columns.
        shape: The shape of one row, where the column does not tell it.
        image: How to decode a column of image files.
        handle_invalid: What an invalid row gives: "error", "skip" it, or "keep" it with nulls.
        time_zones: The zone of each column whose times come without one, if that is not UTC.
    """

    columns: Columns | None = setting(checks.optional(_columns), None)
    shape: Shape | None = setting(checks.row_shape, None)
    image: ImageOptions | None = setting(IMAGE, None)
    handle_invalid: str = setting(HANDLE_INVALID, "error")
    time_zones: Mapping[str, str] | None = setting(
        checks.optional(checks.mapping(checks.text)), None
    )

    def spec(
        self, net: Module, dtype: type[np.floating] | None, holds_files: Callable[[str], bool]
    ) -> ColumnSpec:
        """How to read these columns for `net`, with its floats in `dtype`."""
        own = table_columns(net)
        if own is not None:
            require_columns(net, own)
            return ColumnSpec(own, strict=self.handle_invalid == "error", dtype=dtype, kind=TABLE)
        parts = [
            column_spec(
                names,
                self.shape,
                self.image_for(net, kind, holds_files(names[0])),
                self.handle_invalid,
                dtype,
                kind,
            )
            for names, kind in self.by_input(net)
        ]
        return joint_spec(parts, dtype) if net.takes_several else parts[0]

    def by_input(self, net: Module) -> list[tuple[tuple[str, ...], TensorType]]:
        """The columns of each input of `net`, in order, with the type that it takes there."""
        columns = self.columns
        if columns is None and net.input_names:
            columns = {name: name for name in net.input_names}
        if columns is None:
            raise ConfigError(f"name the columns that {net.label} reads")
        if net.takes_several and self.shape is not None:
            raise ConfigError(
                f"{net.label} has several inputs, so give their shapes in its input_types, "
                "not as inputShape"
            )
        wanted = wanted_inputs(net, columns if isinstance(columns, Mapping) else None)
        given = [columns[name] for name in wanted] if isinstance(columns, Mapping) else [columns]
        if not all(map(column_names, given)):
            raise ConfigError("name at least one input column")
        return list(zip(map(column_names, given), wanted.values(), strict=True))

    def image_for(self, net: Module, wanted: TensorType, is_binary: bool) -> ImageOptions | None:
        """Among several inputs, image options apply to each binary column that must give floats."""
        return self.image if not net.takes_several or (wanted.kind == FLOAT and is_binary) else None


def require_columns(net: Module, columns: Sequence[str]) -> None:
    """An encoder knows its columns only once it is fitted."""
    if not columns:
        require_sizes(unsized_layers(net)[0])


def wanted_inputs(module: Module, mapped: Mapping[str, object] | None) -> dict[str, TensorType]:
    """The type of each input, by name and in order. `mapped` must have exactly those names."""
    if mapped is None:
        if module.takes_several:
            known = ", ".join(module.input_names or ()) or "under any names"
            raise ConfigError(
                f"{module.label} takes several inputs, so set inputMap to a column for each "
                f"({known})"
            )
        return named_inputs(module)
    names = module.input_names or (tuple(mapped) if module.takes_several else tuple(mapped)[:1])
    if set(names) != set(mapped) or not names:
        raise ConfigError(
            f"inputMap names the inputs {', '.join(mapped)}, but {module.label} has "
            f"{', '.join(names) if module.input_names else 'one input'}"
        )
    return named_inputs(module, dict.fromkeys(names))


def float_type_of(module: Module) -> type[np.floating]:
    """The widest float type among the parameters, or float32."""
    return np.result_type(np.float32, *{p.dtype for p in module.parameters().values()}).type


def column_spec(
    names: Sequence[str],
    shape: Sequence[int] | None,
    image: ImageOptions | None,
    handle_invalid: str,
    dtype: type[np.floating] | None = None,
    wanted: TensorType = ANY_FLOATS,
) -> ColumnSpec:
    """Check the user's options for an input, and gather them for the reader."""
    image = checks.checked("input", "image", IMAGE, image)
    checked_shape = checks.checked("input", "the shape", checks.row_shape, shape) or (
        image and image.shape
    )
    strict = checks.checked("input", "handleInvalid", HANDLE_INVALID, handle_invalid) == "error"
    if not checked_shape and wanted.shape and not wanted.varies:
        checked_shape = wanted.batch_shape[1:]
    varies = wanted.varies and not checked_shape
    return ColumnSpec(
        tuple(names), checked_shape or None, image, strict, dtype, kind=wanted.kind, varies=varies
    )


def joint_spec(parts: Sequence[ColumnSpec], dtype: type[np.floating] | None = None) -> ColumnSpec:
    names = tuple(name for part in parts for name in part.names)
    return ColumnSpec(names, strict=parts[0].strict, dtype=dtype, parts=tuple(parts))
