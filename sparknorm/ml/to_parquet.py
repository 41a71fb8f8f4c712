"""Transforming a table straight into Parquet files."""

import os
from typing import TYPE_CHECKING, Any

from pyspark.sql import DataFrame

from sparknorm.errors import ConfigError
from sparknorm.spark.scoring.parquet_table import write_parquet


class ToParquet:
    """Gives a transformer the method `transformToParquet`."""

    if TYPE_CHECKING:

        def transform(self, dataset: DataFrame, params: Any = None) -> DataFrame: ...

    def transformToParquet(
        self, df: DataFrame, path: str | os.PathLike[str], overwrite: bool = False
    ) -> None:
        """Save the table that `transform(df).write.parquet(path)` gives, usually much faster.

        Where it is safe, the workers that score the rows also write them. Otherwise Spark's writer
        does. With `overwrite`, an older table is replaced only once the new one is whole. The
        input is never replaced, nor is a folder that holds anything but a table.
        """
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"transformToParquet takes the path of a folder, not {path!r:.80}")
        if not isinstance(overwrite, bool):
            raise ConfigError(f"overwrite must be True or False, not {overwrite!r:.80}")
        write_parquet(self.transform(df), os.fspath(path), overwrite=overwrite)
