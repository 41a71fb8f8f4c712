"""Writing a job's results without losing what is already there."""

from collections.abc import Iterable
from typing import Any

from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as st

from sparknorm.cli.io import catalog
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.sources import format_by_name
from sparknorm.errors import SchemaError
from sparknorm.files import AnyPath, located
from sparknorm.ml.table_types import in_types_of_table
from sparknorm.spark.scoring.parquet_table import table_writer, write_parquet
from sparknorm.spark.storage.outputs import OutputFolder
from sparknorm.spark.storage.partitions import UNPARTITIONED, Partitioning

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


def free_model_path(output: config.Output, *beside: str) -> AnyPath:
    """Where the model goes, once its files and those with the endings `beside` may be written."""
    path = located(config.required(output.model, "[output] model", "--save"))
    others = [path.with_suffix(ending) for ending in beside]
    catalog.check_free([*catalog.files_of(path), *others], output.overwrite)
    return path


def optional_table(spark: SparkSession, job: config.Job) -> "TableTarget | None":
    """The checked place of the table that a fit or a training writes, if it was asked for one."""
    if not job.output.path:
        return None
    target = TableTarget(spark, job.output.path, job.output.overwrite)
    models = [job.output.model, job.model.path, job.model.weights, job.fit.update]
    target.check([job.input.path, job.train.test_path, job.output.plot, *models])
    return target


class TableTarget:
    """A folder of part files."""

    def __init__(self, spark: SparkSession, path: str, overwrite: bool) -> None:
        self.folder = OutputFolder(spark, path, overwrite_hint="give --overwrite")
        self._overwrite = overwrite

    def check(self, needed: Iterable[str | None], *, replaces_some: bool = False) -> None:
        """Refuse to replace anything unasked, anything `needed`, or a folder that is no table."""
        self.folder.check(overwrite=self._overwrite or replaces_some, needed=filter(None, needed))

    def write(self, df: DataFrame, kind: str, partitioning: Partitioning = UNPARTITIONED) -> None:
        if kind == "parquet":
            df = in_types_of_table(df, self.folder.path, partitioning)
            write_parquet(
                df, self.folder.path, overwrite=self._overwrite, partitioning=partitioning
            )
        else:
            save = table_writer(df, partitioning).options(**CSV_OPTIONS).csv
            self.folder.write(save, overwrite=self._overwrite, rows=df, partitioning=partitioning)


def write_output(
    job: config.Job, df: DataFrame, target: TableTarget, partitioning: Partitioning = UNPARTITIONED
) -> None:
    with terminal.working("writing the output"):
        target.write(df, output_format(job.output), partitioning)
    terminal.say(f"Output: {job.output.path}")
