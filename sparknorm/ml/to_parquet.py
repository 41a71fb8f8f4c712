"""Transforming a table straight into Parquet files."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame

from sparknorm.core import checks
from sparknorm.errors import ConfigError
from sparknorm.frames.inputs import column_names
from sparknorm.ml.table_types import in_types_of_table
from sparknorm.spark.scoring.parquet_table import write_parquet
from sparknorm.spark.storage.partitions import Partitioning


class ToParquet:
    """Gives a transformer the method `transformToParquet`."""

    if TYPE_CHECKING:

        def transform(self, dataset: DataFrame, params: Any = None) -> DataFrame: ...

    def transformToParquet(
        self,
        df: DataFrame,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        *,
        partitionBy: str | Sequence[str] | None = None,
        replacePartitions: bool = False,
    ) -> None:
        """Save the table that `transform(df).write.parquet(path)` gives, usually much faster.

        Where it is safe, the workers that score the rows also write them. Otherwise Spark's writer
        does. With `overwrite`, an older table is replaced only once the new one is whole. The
        input is never replaced, nor is a folder that holds anything but a table.

        `partitionBy` makes a folder for each value of these columns. With `replacePartitions`, the
        partitions that get rows are replaced, each whole, and the others stay as they are. Numbers
        get the types that the table has, and one that does not fit is an error.
        """
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"transformToParquet takes the path of a folder, not {path!r:.80}")
        for name, value in {"overwrite": overwrite, "replacePartitions": replacePartitions}.items():
            if not isinstance(value, bool):
                raise ConfigError(f"{name} must be True or False, not {value!r:.80}")
        columns = checks.checked(
            "transformToParquet", "partitionBy", column_names, partitionBy or ()
        )
        if replacePartitions and not columns:
            raise ConfigError("replacePartitions needs partitionBy")
        partitioning = Partitioning(columns, replacePartitions)
        scored = in_types_of_table(self.transform(df), os.fspath(path), partitioning)
        write_parquet(scored, os.fspath(path), overwrite=overwrite, partitioning=partitioning)
