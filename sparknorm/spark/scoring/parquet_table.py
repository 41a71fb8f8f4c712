"""Saving a DataFrame as a Parquet table, which replaces an older one only once it is whole.

Spark's writer takes most of the time of a transform from file to file. So where the DataFrame is
the result of a transform, and it is known to be safe, the workers that score the rows also write
them, with pyarrow.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, DataFrameWriter
from pyspark.sql import types as st

from sparknorm.core import checks
from sparknorm.core.signature import FLOAT
from sparknorm.errors import DataError, SchemaError
from sparknorm.spark import internals
from sparknorm.spark.columns.sources import Reference, matching, quoted, quoted_name, vector_parts
from sparknorm.spark.columns.tables import TableColumns
from sparknorm.spark.parquet.checksums import checksum_path
from sparknorm.spark.parquet.files import StoredColumn
from sparknorm.spark.parquet.row_groups import is_filtered, thinned
from sparknorm.spark.parquet.scan import arrow_type, locate_columns
from sparknorm.spark.parquet.write_options import FileFormat, file_format, types_within
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring.origins import ORIGINS, Origin
from sparknorm.spark.scoring.parquet_parts import LOCATOR, PartWriter, write_part
from sparknorm.spark.scoring.routes import Request
from sparknorm.spark.storage.outputs import OutputFolder
from sparknorm.spark.storage.partitions import UNPARTITIONED, Partitioning

# A worker holds one row group in memory.
ROW_GROUP_BYTES = 32 << 20
# To send a row's place in its file takes Spark about as long as to send so many columns.
_SCALARS_IN_A_LOCATOR = 6


def write_parquet(
    df: DataFrame, path: str, *, overwrite: bool = False, partitioning: Partitioning = UNPARTITIONED
) -> None:
    """Save the table that `df.write.parquet(path)` would save. A failed job changes nothing."""
    if df.isStreaming:
        raise DataError("a stream has no end, so it cannot be saved as one table; use writeStream")
    spark = df.sparkSession
    folder, writer = OutputFolder(spark, path), table_writer(df, partitioning)
    place = internals.HadoopPath.of(spark, folder.path)
    is_plain = place is not None and place.local_path() is not None and not partitioning.columns
    save = (_by_workers(df) if is_plain else None) or writer.parquet

    def copy(draft: str, target: str) -> None:
        rows = spark.read.schema(df.schema).parquet(internals.escape_glob(draft))
        table_writer(rows, partitioning).parquet(target, "overwrite")

    with plain_errors():
        folder.write(save, overwrite=overwrite, rows=df, copy=copy, partitioning=partitioning)


def table_writer(df: DataFrame, partitioning: Partitioning) -> DataFrameWriter:
    """Spark's writer, for a whole folder."""
    writer = df.write.option("partitionOverwriteMode", "static")
    for name in partitioning.columns:
        if not matching(df, name):
            hint = checks.suggestion(name, df.columns)
            raise SchemaError(f"there is no column {name!r} to partition by; {hint}")
    return writer.partitionBy(*partitioning.columns) if partitioning.columns else writer


def _by_workers(df: DataFrame) -> Callable[[str, str], None] | None:
    """A function with which workers save `df`, or None if it takes Spark's writer."""
    origin = ORIGINS.get(df)
    # On the SQL route no worker runs, and to ask for pandas is to avoid Arrow's buffers.
    if origin is None or origin.route == "sql" or origin.request.route == "pandas":
        return None
    request = origin.request
    added = [origin.struct] if origin.struct else [out.name for out in request.scorer.outputs]
    added += [*origin.from_input, *([origin.naming.column] if origin.naming else [])]
    kept = [field for field in df.schema.fields if field.name not in added]
    if df.is_cached or not all(_crosses_arrow(field.dataType, request) for field in kept):
        return None
    form = file_format(df.sparkSession, df.schema)
    return None if form is None else lambda path, mode: _run(origin, kept, form, path)


def _crosses_arrow(kind: st.DataType, request: Request) -> bool:
    """Whether Spark can be relied on to send a column of this type to Python."""
    inner = list(types_within(kind))
    # Where only the rows of a batch are limited, whole files in a column may not fit into one.
    too_large = st.BinaryType() in [kind, *inner] and not internals.limits_batch_bytes(
        request.df.sparkSession
    )
    return not too_large and VectorUDT() not in inner


def _run(origin: Origin, kept: list[st.StructField], form: FileFormat, path: str) -> None:
    """Have the workers write the table into the new folder `path`.

    Every attempt of a task writes a file of its own into a hidden folder. Spark gives one result
    for each task, however often it ran, and only the files that those name join the table.
    """
    place = internals.HadoopPath.of(origin.request.df.sparkSession, path)
    table = None if place is None else place.local_path()
    assert table is not None
    attempts = table / "_attempts"
    attempts.mkdir(parents=True)
    rows, writer = _plan(origin, kept, form, attempts)
    receive = ship(writer, rows.sparkSession)
    results = rows.mapInArrow(lambda batches: receive()(batches), "name string").collect()
    # A table without rows still needs a file, to hold its schema.
    for name in [row.name for row in results] or [write_part(attempts, 0, form, [])]:
        (attempts / name).rename(table / name)
        checksum_path(attempts / name).rename(checksum_path(table / name))
    # A speculative attempt may still be writing here. Spark's reader ignores what it leaves.
    shutil.rmtree(attempts, ignore_errors=True)
    (table / "_SUCCESS").touch()


def _plan(
    origin: Origin, kept: list[st.StructField], form: FileFormat, folder: Path
) -> tuple[DataFrame, PartWriter]:
    """The columns that Spark sends to the tasks, and what each task does with them."""
    request, df = origin.request, origin.request.df
    fields = {field.name: field for field in kept}
    own = _readable_inputs(request)
    fields |= {field.name: field for field in own}
    keys = {name: f"c{i}" for i, name in enumerate(fields)}
    sent: dict[str, Reference] = {} if own else {"input": request.source.column()}

    tensors = [name for name, field in fields.items() if _is_tensor(field.dataType)]
    scalars = [name for name, field in fields.items() if arrow_type(field.dataType) is not None]
    costly = tensors or (scalars if len(scalars) > _SCALARS_IN_A_LOCATOR else [])
    fetched: dict[str, StoredColumn] = {}
    if request.route != "arrow":
        columns = {keys[name]: quoted_name(name) for name in costly}
        if located := locate_columns(df, columns, at_any_cost=request.route == "parquet"):
            fetched, sent[LOCATOR] = located
    vectors = []
    for name, key in keys.items():
        if key in fetched:
            continue
        sent[key] = quoted_name(name)
        if isinstance(fields[name].dataType, VectorUDT):
            sent[key] = vector_parts(quoted(name))
            vectors.append(key)
    computed = {name: f"computed{i}" for i, name in enumerate(origin.from_input)}
    sent |= {key: origin.from_input[name] for name, key in computed.items()}
    reads_groups = list(sent) == [LOCATOR] and not is_filtered(df.select(*map(quoted_name, fields)))
    writer = PartWriter(
        scorer=request.scorer,
        skip=request.skip,
        struct=origin.struct,
        naming=origin.naming,
        input_keys=[keys[field.name] for field in own] or ["input"],
        kept={field.name: keys[field.name] for field in kept} | computed,
        fetched=fetched,
        reads_groups=reads_groups,
        sent_vectors=vectors,
        format=form,
        row_group_bytes=ROW_GROUP_BYTES,
        folder=folder,
    )
    return (thinned(df) if reads_groups else df).select(*sent.values()).toDF(*sent), writer


def _readable_inputs(request: Request) -> list[st.StructField]:
    """The input columns, if the reader takes them all as they are. They then come in only once."""
    source, spec = request.source, request.source.spec
    found = [matching(request.df, name) for name in spec.names]
    if spec.parts or not all(found):
        return []
    if isinstance(source, TableColumns):
        is_readable = all(isinstance(reference, str) for reference in source.sent())
    elif spec.kind == FLOAT:
        is_readable = spec.image is not None or _is_tensor(source.types[0])
    else:
        is_readable = len(found) == 1
    return [fields[0] for fields in found] if is_readable else []


def _is_tensor(kind: st.DataType) -> bool:
    return isinstance(kind, st.ArrayType | VectorUDT) and arrow_type(kind) is not None
