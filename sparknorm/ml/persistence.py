"""Saving and loading stages through the DataFrame API, so any file system and Connect work.

A stage is Spark's own `metadata` folder, and its model file in chunks in a Parquet folder.
"""

import json
from typing import Any, Generic, Self, TypeVar

import pandas as pd
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import functions as sf

from sparknorm.core.module import Module, from_bytes, to_bytes
from sparknorm.errors import FormatError
from sparknorm.loading import STAGE_MODULE_FOLDER
from sparknorm.ml.params import Stage
from sparknorm.spark.folders import Folder

FORMAT = 1
_CHUNK_BYTES = 8 << 20

S = TypeVar("S", bound="StoredStage")


class StoredStage(Stage, MLReadable[Any], MLWritable):
    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        """The module, and whatever else is not a param, as JSON."""
        raise NotImplementedError

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        raise NotImplementedError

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
        """Replaces Spark's, whose overwrite needs the JVM and deletes the old stage first."""
        folder = Folder(self.sparkSession, str(path))
        if self.shouldOverwrite and folder.exists():
            folder.write(self._write, overwrite=True)
        else:
            self._write(str(path), "overwrite" if self.shouldOverwrite else "error")

    def _write(self, path: str, mode: str) -> None:
        """The metadata comes last, and completes the stage."""
        spark, stage = self.sparkSession, self._stage
        module, extras = stage._stored()
        content = b"" if module is None else to_bytes(module)
        params = {p.name: value for p, value in stage._paramMap.items() if p.name != "module"}
        own = {"format": FORMAT, "has_module": module is not None, **extras}
        metadata = DefaultParamsWriter._get_metadata_to_save(
            stage, spark, {"sparknorm": own}, params
        )
        row = spark.range(1, numPartitions=1).select("id", sf.lit(metadata).alias("value"))
        # Writing no rows makes the folder, and lets Spark refuse or empty one that exists.
        row.limit(0).write.mode(mode).partitionBy("id").text(path)
        if module is not None:
            starts = range(0, len(content), _CHUNK_BYTES)
            chunks = pd.DataFrame(
                {"offset": starts, "content": [content[at : at + _CHUNK_BYTES] for at in starts]}
            )
            frame = spark.createDataFrame(chunks, "offset long, content binary").coalesce(1)
            frame.write.parquet(f"{path}/{STAGE_MODULE_FOLDER}", compression="none")
        row.select("value").write.text(f"{path}/metadata")


class _Reader(MLReader[S], Generic[S]):
    def __init__(self, kind: type[S]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> S:
        spark = self.sparkSession
        lines = spark.read.text(f"{path}/metadata").collect()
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
        module = None
        if own["has_module"]:
            chunks = sorted(spark.read.parquet(f"{path}/{STAGE_MODULE_FOLDER}").collect())
            module = from_bytes(b"".join(chunk.content for chunk in chunks), path)
        stage = self._kind()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        stage._restore(module, own)
        return stage
