"""Saving and loading stages through the DataFrame API, so any file system and Connect work.

A stage is Spark's own `metadata` folder, and its model file in chunks in a Parquet folder.
"""

import json
import time
from typing import Any, Generic, Self, TypeVar

import pandas as pd
from pyspark.ml.util import (
    DefaultParamsReader,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from sparknorm.core.model_file import to_bytes
from sparknorm.core.module import Module
from sparknorm.errors import FormatError
from sparknorm.loading import STAGE_MODULE_FOLDER, module_of_stage
from sparknorm.ml.params import KeywordParams
from sparknorm.spark.platform.internals import escape_glob, set_uid
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.hadoop import path_in

FORMAT = 1
_CHUNK_BYTES = 8 << 20
_FILE_BYTES = 16 << 20

S = TypeVar("S", bound="StoredStage")


class StoredStage(KeywordParams, MLReadable[Any], MLWritable):
    """A stage that saves and loads. A subclass says what it holds besides its params."""

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        """The module, and whatever else is not a param, as JSON."""
        raise NotImplementedError

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        """Take back what `_stored` gave."""
        raise NotImplementedError

    def _write_tables(self, path: str) -> None:
        """Save in the stage's folder whatever is too large for the driver."""

    def _read_tables(self, spark: SparkSession, path: str) -> None:
        """Take back what `_write_tables` saved. `path` is ready for Spark's reader."""

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Self]:
        return _Reader(cls)


class _Writer(MLWriter):
    def __init__(self, stage: StoredStage) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        """Save the stage. Spark's own method needs the JVM, and deletes an old stage first."""
        folder = Folder(self.sparkSession, str(path))
        if self.shouldOverwrite and folder.exists():
            folder.write(self._write, overwrite=True)
        else:
            self._write(str(path), "overwrite" if self.shouldOverwrite else "error")

    def _write(self, path: str, mode: str) -> None:
        """Write the metadata last, so that a stage that was cut short does not load."""
        spark, stage = self.sparkSession, self._stage
        module, extras = stage._stored()
        content = b"" if module is None else to_bytes(module)
        own = {"format": FORMAT, "has_module": module is not None, **extras}
        metadata = json.dumps(_metadata(stage, spark.version) | {"sparknorm": own})
        row = spark.range(1, numPartitions=1).select("id", sf.lit(metadata).alias("value"))
        # Writing no rows makes the folder, and lets Spark refuse or empty one that exists.
        # In the dynamic mode it would empty only the partitions that were written, which is none.
        emptier = row.limit(0).write.mode(mode).option("partitionOverwriteMode", "static")
        emptier.partitionBy("id").text(path)
        # A job for each file, as the JVM holds several copies of whatever a job is given.
        for start in range(0, len(content), _FILE_BYTES):
            starts = range(start, min(start + _FILE_BYTES, len(content)), _CHUNK_BYTES)
            chunks = pd.DataFrame(
                {"offset": starts, "content": [content[at : at + _CHUNK_BYTES] for at in starts]}
            )
            frame = spark.createDataFrame(chunks, "offset long, content binary").coalesce(1)
            frame.write.parquet(f"{path}/{STAGE_MODULE_FOLDER}", "append", compression="none")
        stage._write_tables(path)
        row.select("value").write.text(f"{path}/metadata")


def _metadata(stage: StoredStage, spark_version: str) -> dict[str, Any]:
    """What Spark records of any stage, and reads to load it as a part of a pipeline."""
    params = [p for p in stage.params if p.name != "module"]
    cleared = stage.copy()
    for p in params:
        cleared.clear(p)
    return {
        "class": f"{stage.__module__}.{type(stage).__name__}",
        "timestamp": round(time.time() * 1000),
        "sparkVersion": spark_version,
        "uid": stage.uid,
        "paramMap": {p.name: stage.getOrDefault(p) for p in params if stage.isSet(p)},
        "defaultParamMap": {p.name: cleared.getOrDefault(p) for p in params if stage.hasDefault(p)},
    }


class _Reader(MLReader[S], Generic[S]):
    def __init__(self, kind: type[S]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> S:
        spark, pattern = self.sparkSession, escape_glob(str(path))
        folder = path_in(spark, str(path), only_to_read=True)
        lines = spark.read.text(f"{pattern}/metadata").collect()
        try:
            metadata = json.loads(lines[0][0])
        except (IndexError, ValueError):
            raise FormatError(f"{path}: the stage's metadata is damaged") from None
        if metadata["class"].rpartition(".")[2] != self._kind.__name__:
            raise FormatError(f"{path} holds a {metadata['class']}, not a {self._kind.__name__}")
        own = metadata["sparknorm"]
        if own["format"] > FORMAT:
            raise FormatError(
                f"{path}: format {own['format']} is newer than {FORMAT}; upgrade sparknorm"
            )
        module = module_of_stage(folder) if own["has_module"] else None
        stage = self._kind()
        set_uid(stage, metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        stage._restore(module, own)
        stage._read_tables(spark, pattern)
        return stage
