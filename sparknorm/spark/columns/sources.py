"""Checking input columns against the schema on the driver, before any job runs."""

import math
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from pyspark.errors import AnalysisException
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.core.signature import BYTES, FLOAT, INTEGER, TEXT, TensorType
from sparknorm.core.type_inference import probe
from sparknorm.errors import ConfigError, SchemaError, ShapeError, SparknormWarning
from sparknorm.frames.inputs import ANY_FLOATS, column_names, column_spec, joint_spec
from sparknorm.frames.outputs import VECTOR
from sparknorm.frames.reader import ColumnSpec
from sparknorm.spark import internals
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.parquet.fetching import fetch
from sparknorm.spark.parquet.scan import LocatedColumn, locate_column

_NARROW = (st.FloatType, st.ShortType, st.ByteType, st.BooleanType)
_LARGEST_SAFE_BATCH = 256 << 20


# A `Column` takes a dozen calls to the JVM to make, and a name a third of that to pass. So a column
# that is used as it is stays a name, quoted for Spark.
Reference: TypeAlias = Column | str

_FIELDS: WeakKeyDictionary[DataFrame, dict[str, list[st.StructField]]] = WeakKeyDictionary()


def quoted_name(name: str) -> str:
    """What Spark takes for the top-level column with exactly this name, dots and all."""
    return "`" + name.replace("`", "``") + "`"


def quoted(name: str) -> Column:
    """The column for a `quoted_name`."""
    return sf.col(quoted_name(name))


def as_column(reference: Reference) -> Column:
    return sf.col(reference) if isinstance(reference, str) else reference


def scratch_name() -> str:
    """A name for a temporary column, which no column of the user's will have."""
    return f"_sparknorm_{uuid.uuid4().hex[:12]}"


def is_case_sensitive(df: DataFrame) -> bool:
    """Whether Spark tells apart names that differ only in case."""
    return internals.setting(df.sparkSession, "spark.sql.caseSensitive").lower() == "true"


def matching(df: DataFrame, name: str) -> list[st.StructField]:
    """The top-level columns that Spark would take this name for."""
    if df not in _FIELDS:
        by_name: dict[str, list[st.StructField]] = {}
        for field in df.schema.fields:
            by_name.setdefault(field.name.lower(), []).append(field)
        _FIELDS[df] = by_name
    loose = _FIELDS[df].get(name.lower(), [])
    exact = [field for field in loose if field.name == name]
    if exact != loose and is_case_sensitive(df):
        return exact
    return loose


def refer_to(df: DataFrame, name: str) -> tuple[Reference, st.DataType]:
    """A top-level column, or else a nested field such as "reading.values"."""
    fields = matching(df, name)
    if len(fields) > 1:
        raise SchemaError(f"{len(fields)} columns are named {name!r}")
    if fields:
        return quoted_name(name), fields[0].dataType
    if "." in name or "`" in name:
        try:
            return sf.col(name), df.select(name).schema[0].dataType
        except AnalysisException:
            pass
    raise SchemaError(f"there is no column {name!r}; {checks.suggestion(name, df.columns)}")


def find(df: DataFrame, name: str) -> tuple[Column, st.DataType]:
    """`refer_to`, for a column that is computed with."""
    reference, kind = refer_to(df, name)
    return as_column(reference), kind


def type_of(df: DataFrame, name: str) -> st.DataType:
    return refer_to(df, name)[1]


def is_number(kind: st.DataType) -> bool:
    return isinstance(kind, st.NumericType | st.BooleanType)


def element_of(kind: st.DataType) -> tuple[st.DataType, int]:
    """The type within any arrays, and how deep it lies."""
    depth = 0
    while isinstance(kind, st.ArrayType):
        kind, depth = kind.elementType, depth + 1
    return kind, depth


@dataclass(frozen=True)
class Source:
    """Input columns that exist and can be read as tensors."""

    spec: ColumnSpec
    references: tuple[Reference, ...]
    types: tuple[st.DataType, ...]
    locator: Column | None = None
    # For a net with several inputs: the source of each.
    parts: "tuple[Source, ...]" = ()

    @classmethod
    def of(
        cls,
        df: DataFrame,
        names: str | Sequence[str],
        shape: Sequence[int] | None = None,
        image: ImageOptions | None = None,
        handle_invalid: str = "error",
        dtype: type[np.floating] | None = None,
        wanted: TensorType = ANY_FLOATS,
    ) -> "Source":
        """Find the columns `names` in `df`, and check that their types make what is `wanted`."""
        names = checks.checked("input", "columns", column_names, names)
        if not names:
            raise ConfigError("name at least one input column")
        references, types = zip(*(refer_to(df, name) for name in names), strict=True)
        for name, kind in zip(names, types, strict=True):
            _check_type(name, kind, wanted, alone=len(names) == 1, image=image is not None)
        narrow = image is not None or all(isinstance(element_of(t)[0], _NARROW) for t in types)
        dtype = dtype or (np.float32 if narrow else np.float64)
        source = cls(
            column_spec(names, shape, image, handle_invalid, dtype, wanted), references, types
        )
        if source.is_scalar and math.prod(source.row_shape or ()) != len(names):
            raise SchemaError(
                f"{len(names)} scalar columns do not fill the shape {source.spec.shape}"
            )
        return source

    @classmethod
    def together(cls, parts: Sequence["Source"], dtype: type[np.floating]) -> "Source":
        """The sources of a net's several inputs, as one that gives a tuple of batches."""
        references = tuple(reference for part in parts for reference in part.references)
        types = tuple(kind for part in parts for kind in part.types)
        return cls(
            joint_spec([part.spec for part in parts], dtype), references, types, None, (*parts,)
        )

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(map(as_column, self.references))

    @property
    def is_scalar(self) -> bool:
        """Whether this is one input, made of columns of single numbers."""
        return not self.parts and is_number(self.types[0])

    @property
    def is_vector(self) -> bool:
        return not self.parts and isinstance(self.types[0], VectorUDT)

    @property
    def row_shape(self) -> Shape | None:
        """The shape of one row, or None where only the data can tell."""
        if self.spec.shape or not self.is_scalar:
            return self.spec.shape
        return () if self.spec.kind == INTEGER and len(self.types) == 1 else (len(self.types),)

    @property
    def input_types(self) -> Value:
        """The `TensorType` of the batches that the reader will give, or a tuple of them."""
        if self.parts:
            return tuple(part.input_types for part in self.parts)
        if self.spec.sparse_size:
            return TensorType(FLOAT, (None, 2))
        if self.spec.varies and element_of(self.types[0])[1] == 1:
            return TensorType(self.spec.kind, (None,))
        return TensorType(self.spec.kind, self.row_shape)

    @property
    def number_type(self) -> str:
        """Spark's name for the float type that is computed in."""
        return "float" if self.spec.dtype is np.float32 else "double"

    @property
    def output_kind(self) -> str:
        """The default type of the output: a Vector if an input is one, and otherwise an array."""
        has_vector = any(isinstance(kind, VectorUDT) for kind in self.types)
        return VECTOR if has_vector else f"array<{self.number_type}>"

    def converted(self, *, for_pandas: bool = False) -> list[Column]:
        """The columns with their numbers in the type that will be computed in."""
        if self.parts:
            return [part.column(for_pandas=for_pandas) for part in self.parts]
        if self.is_vector:
            return [vector_parts(self.columns[0])]
        pairs = zip(self.columns, self.types, strict=True)
        if self.spec.kind == INTEGER and for_pandas:
            # One null would make pandas round the others to floats.
            return [
                _with_elements(c, kind, "string") if element_of(kind)[0] == st.LongType() else c
                for c, kind in pairs
            ]
        if self.spec.image is not None or self.spec.kind != FLOAT:
            return list(self.columns)
        return [_with_elements(column, kind, self.number_type) for column, kind in pairs]

    def column(self, *, for_pandas: bool = False) -> Column:
        """The one column that Spark sends to Python for this input."""
        if self.locator is not None:
            return self.locator
        return as_one_column(self.converted(for_pandas=for_pandas), as_struct=bool(self.parts))

    def read_from_files(self, found: LocatedColumn) -> "Source":
        """This source on the Parquet route, where Spark sends only each row's place."""
        spec = replace(self.spec, fetch=partial(fetch, found.stored))
        return replace(self, spec=spec, locator=found.locator)

    def locate_in_files(self, df: DataFrame, *, at_any_cost: bool) -> LocatedColumn | str:
        """How workers can read this input from Parquet files, or the reason why they cannot."""
        is_plain = self.spec.kind == FLOAT and not (self.parts or self.spec.varies)
        if self.is_scalar or self.spec.image is not None or not is_plain:
            return "the input is not one array or Vector column of floats"
        return locate_column(df, self.columns[0], at_any_cost=at_any_cost)

    def probe(self, module: Module) -> Value | None:
        """The module's output for no rows, or None if only the data can tell its shape.

        It follows from the types alone, and raises their errors before any job.
        """
        try:
            return probe(module, self.input_types)
        except ShapeError as error:
            raise SchemaError(f"{self.spec.label}: {error}") from None


def as_one_column(columns: Sequence[Column], *, as_struct: bool = False) -> Column:
    """A single column as it is, or several as the fields of a struct."""
    if len(columns) == 1 and not as_struct:
        return columns[0]
    return sf.struct(*(column.alias(f"c{i}") for i, column in enumerate(columns)))


def warn_of_large_batches(df: DataFrame, source: Source) -> None:
    """Warn if this Spark would send more of these rows at once than a worker should hold."""
    spark, shape = df.sparkSession, source.spec.shape
    if shape is None or source.spec.fetch or internals.limits_batch_bytes(spark):
        return
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    fitting = max(_LARGEST_SAFE_BATCH // (8 * math.prod(shape)), 1)
    if not 0 < int(internals.setting(spark, setting, "0")) <= fitting:
        message = f"rows of shape {shape} may exhaust memory; set {setting} to {fitting}"
        warnings.warn(message, SparknormWarning, stacklevel=2)


def _with_elements(column: Column, kind: st.DataType, element: str) -> Column:
    """`column`, with the values within any arrays cast to the type named `element`."""
    depth = element_of(kind)[1]
    wanted = "array<" * depth + element + ">" * depth
    return column if kind.simpleString() == wanted else column.cast(wanted)


def vector_parts(vector: Column) -> Column:
    """The struct behind a Vector, with no indices instead of null ones where it is dense.

    To measure a batch, Spark walks over its trailing null lists again after every row.
    """
    parts = sf.unwrap_udt(vector)
    return parts.withField("indices", sf.coalesce(parts["indices"], sf.array()))


def _check_type(
    name: str, kind: st.DataType, takes: TensorType, *, alone: bool, image: bool
) -> None:
    if takes.kind in (TEXT, BYTES):
        expected = st.StringType if takes.kind == TEXT else st.BinaryType
        usable = alone and isinstance(kind, expected)
        wanted = f"one {expected.typeName()} column, as the net takes {takes.kind}"
    elif image:
        usable, wanted = (
            alone and isinstance(kind, st.BinaryType),
            "one binary column of image files",
        )
    elif alone:
        usable = isinstance(kind, VectorUDT) or is_number(element_of(kind)[0])
        wanted = "a Vector, an array of numbers or a number (or image options, for image files)"
    else:
        usable, wanted = is_number(kind), "a number, as one of several columns"
    if not usable:
        raise SchemaError(f"column {name!r} has the type {kind.simpleString()}; expected {wanted}")
