"""Writing a job's results without losing what is already there."""

import uuid
from collections.abc import Iterable
from typing import Any

from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.cli import config
from sparknorm.cli.reading import format_by_name
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.spark.columns import quoted
from sparknorm.spark.session import classic_context

CSV_OPTIONS: dict[str, Any] = {
    "header": True,
    "escape": '"',
    "ignoreLeadingWhiteSpace": False,
    "ignoreTrailingWhiteSpace": False,
}


def output_format(output: config.Output) -> str:
    return output.format or ("csv" if format_by_name(output.path or "") == "csv" else "parquet")


def ready_for(kind: str, df: DataFrame) -> DataFrame:
    """Refuse columns that the format cannot hold, before any work is done."""
    nested = (VectorUDT, st.ArrayType, st.MapType, st.StructType, st.BinaryType)
    for field in df.schema.fields if kind == "csv" else ():
        if isinstance(field.dataType, nested):
            raise SchemaError(
                f"CSV cannot hold the column {field.name!r} "
                f"of {field.dataType.simpleString()}; write Parquet"
            )
    return df


def spread_vector(df: DataFrame, name: str, width: int) -> DataFrame:
    values = vector_to_array(quoted(name))
    present = quoted(name).isNotNull()
    return df.withColumns({f"{name}_{i}": sf.when(present, values[i]) for i in range(width)}).drop(
        name
    )


class TableTarget:
    """A folder of part files. It is written beside its place, and moved there when complete.

    Spark Connect cannot move files, so there Spark's own save modes apply.
    """

    def __init__(self, spark: SparkSession, path: str, overwrite: bool) -> None:
        self._path = path.rstrip("/") or "/"
        self._overwrite = overwrite
        self._context = classic_context(spark)

    def _at(self, path: str) -> tuple[Any, Any]:
        place = self._context._jvm.org.apache.hadoop.fs.Path(path)
        system = place.getFileSystem(self._context._jsc.hadoopConfiguration())
        return system, system.makeQualified(place)

    def exists(self, within: str = "") -> bool:
        if self._context is None:
            return False
        system, place = self._at(f"{self._path}/{within}")
        return bool(system.exists(place))

    def check(self, needed: Iterable[str | None]) -> None:
        """Refuse to replace anything unasked, anything `needed`, or a folder that is no table."""
        for other in filter(None, needed):
            mine, theirs = (
                str(self._at(p)[1]) if self._context else p for p in (self._path, other)
            )
            if f"{theirs}/".startswith(f"{mine}/"):
                raise ConfigError(f"the output {self._path} would replace {other}")
        if not self.exists():
            return
        if not self._overwrite:
            raise ConfigError(f"{self._path} exists; give --overwrite to replace it")
        system, place = self._at(self._path)
        if not (
            system.isFile(place) or self.exists("_SUCCESS") or len(system.listStatus(place)) == 0
        ):
            raise ConfigError(
                f"{self._path} is a folder that Spark did not write; it stays as it is"
            )

    def write(self, df: DataFrame, kind: str) -> None:
        writer = df.write.format(kind).options(**CSV_OPTIONS if kind == "csv" else {})
        if self._context is None:
            writer.save(self._path, mode="overwrite" if self._overwrite else "error")
            return
        system, place = self._at(self._path)
        draft, old = (
            self._at(f"{place.getParent()}/_{uuid.uuid4().hex}.{end}")[1] for end in ("tmp", "old")
        )
        try:
            writer.save(str(draft))
            replacing = system.exists(place)
            if replacing and not (self._overwrite and system.rename(place, old)):
                raise OSError(f"cannot replace {self._path}")
            if not system.rename(draft, place):
                raise OSError(
                    f"cannot move the result to {self._path}"
                    + f"; its old content is in {old}" * replacing
                )
            system.delete(old, True)
        finally:
            system.delete(draft, True)
