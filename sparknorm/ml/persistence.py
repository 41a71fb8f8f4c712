"""Saving and loading stages through the DataFrame API, so any file system and Connect work.

A stage is Spark's own `metadata` folder, and its model file in chunks in a Parquet folder.
"""

import json
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import pandas as pd
from pyspark.errors import AnalysisException
from pyspark.ml.util import (
    DefaultParamsReader,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from sparknorm.core.module import Module
from sparknorm.core.tensor_file import model_bytes
from sparknorm.errors import FormatError
from sparknorm.loading import STAGE_MODULE_FOLDER, module_of_stage
from sparknorm.ml.params import KeywordParams
from sparknorm.spark.internals import escape_glob, set_uid
from sparknorm.spark.storage.hadoop import path_in
from sparknorm.spark.storage.outputs import OutputFolder, write_nothing

FORMAT = 1
_CHUNK_BYTES = 8 << 20
_FILE_BYTES = 16 << 20

S = TypeVar("S", bound="StoredStage")


@dataclass
class _Source:
    """What a stage was loaded from. Its copies share this, and so know of each other's saves."""

    path: str
    metadata: str
    module: Module | None


class StoredStage(KeywordParams, MLReadable[Any], MLWritable):
    """A stage that saves and loads. A subclass says what it holds besides its params."""

    _loaded_from: _Source | None = None

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        """The module, and whatever else is not a param, as JSON."""
        raise NotImplementedError

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        """Set the stage's state from the two values that `_stored` returned."""
        raise NotImplementedError

    def _write_tables(self, path: str) -> None:
        """Save in the stage's folder whatever is too large for the driver."""

    def _read_tables(self, spark: SparkSession, path: str) -> None:
        """Open the tables that `_write_tables` saved. `path` is escaped for Spark's reader."""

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
        """Save the stage. Spark's own method needs the JVM, and deletes an old stage first.

        A stage that was loaded from `path` and has since learned from more rows replaces only
        what it was loaded from, since another job's update would be lost.
        """
        spark, stage = self.sparkSession, self._stage
        folder = OutputFolder(spark, str(path), "stage")
        module, extras = stage._stored()
        own = {"format": FORMAT, "has_module": module is not None, **extras}
        metadata = json.dumps(_metadata(stage, spark.version) | {"sparknorm": own})
        content = b"" if module is None else model_bytes(module)
        source = stage._loaded_from
        if source is not None and not folder.covers(source.path):
            source = None
        folder.write(
            partial(self._write, content, metadata),
            overwrite=self.shouldOverwrite,
            based_on=source.metadata if source and source.module != module else None,
        )
        if source is not None:
            source.metadata = metadata

    def _write(self, content: bytes, metadata: str, path: str, mode: str) -> None:
        """Write the metadata last, so that a stage that was cut short does not load."""
        spark, stage = self.sparkSession, self._stage
        write_nothing(spark, path, mode)
        # A job for each file, as the JVM holds several copies of whatever a job is given.
        for start in range(0, len(content), _FILE_BYTES):
            starts = range(start, min(start + _FILE_BYTES, len(content)), _CHUNK_BYTES)
            chunks = pd.DataFrame(
                {"offset": starts, "content": [content[at : at + _CHUNK_BYTES] for at in starts]}
            )
            frame = spark.createDataFrame(chunks, "offset long, content binary").coalesce(1)
            frame.write.parquet(f"{path}/{STAGE_MODULE_FOLDER}", "append", compression="none")
        stage._write_tables(path)
        spark.range(1, numPartitions=1).select(sf.lit(metadata)).write.text(f"{path}/metadata")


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
        try:
            return self._load(str(path))
        except Exception:
            if not OutputFolder(self.sparkSession, str(path), "stage").recover():
                raise
        return self._load(str(path))

    def _load(self, path: str) -> S:
        spark = self.sparkSession
        folder = path_in(spark, path, only_to_read=True)
        text = _read_metadata(spark, path)
        try:
            metadata = json.loads(text)
        except ValueError:
            raise FormatError(f"{path}: the stage's metadata is damaged") from None
        if metadata["class"].rpartition(".")[2] != self._kind.__name__:
            raise FormatError(f"{path} holds a {metadata['class']}, not a {self._kind.__name__}")
        own = metadata["sparknorm"]
        if own["format"] > FORMAT:
            raise FormatError(
                f"{path}: format {own['format']} is newer than {FORMAT}; upgrade sparknorm"
            )
        try:
            module = module_of_stage(folder) if own["has_module"] else None
        except FileNotFoundError as error:
            raise FormatError(f"{path} is not whole: it lacks {error.filename}") from None
        stage = self._kind()
        set_uid(stage, metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        stage._restore(module, own)
        stage._read_tables(spark, escape_glob(path))
        if _read_metadata(spark, path) != text:
            raise FormatError(f"{path} was replaced while it was being read; load it again")
        # Only a stage that can be updated is read, changed and saved over itself as a routine.
        if hasattr(stage, "update"):
            stage._loaded_from = _Source(path, text, module)
        return stage


def _read_metadata(spark: SparkSession, path: str) -> str:
    try:
        lines = spark.read.text(f"{escape_glob(path)}/metadata").collect()
    except AnalysisException as error:
        if "PATH_NOT_FOUND" not in str(error):
            raise
        raise FormatError(
            f"there is no whole stage at {path}: {path}/metadata does not exist"
        ) from None
    return "".join(line[0] for line in lines)
