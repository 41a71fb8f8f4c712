"""Recognising the folders of Delta, Iceberg and Hudi tables.

Only such a table's log says which of its Parquet files count, and which of their rows.
"""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from pyspark.sql import SparkSession

from sparknorm.spark.internals import HadoopPath
from sparknorm.spark.storage.folders import Folder, real_path, split_uri

_LOGS = {"_delta_log": "Delta", "metadata": "Iceberg", ".hoodie": "Hudi"}
_ICEBERG_ENDINGS = (".metadata.json", ".metadata.json.gz")


def table_around(spark: SparkSession, folders: Iterable[str]) -> tuple[str, str] | None:
    """The format and the URI of a table that is one of `folders`, or holds one. They are URIs."""
    folders = sorted(folders)
    if not folders:
        return None
    place = HadoopPath.of(spark, folders[0])
    is_local = place is not None and place.local_path() is not None
    if is_local:
        folders += [f"file:{real_path(folder)}" for folder in folders]
    roots = sorted({root for folder in folders for root in _possible_roots(folder)})
    logs = [f"{root}/{name}" for root in roots for name in _LOGS]
    if is_local:
        logs = [log for log in logs if os.path.isdir(split_uri(log)[1])]  # noqa: PTH112
    with ThreadPoolExecutor(16) as pool:
        for log, is_log in zip(logs, pool.map(partial(_is_log, spark, place), logs), strict=True):
            if is_log:
                root, _, name = log.rpartition("/")
                return _LOGS[name], root
    return None


def _possible_roots(folder: str) -> Iterator[str]:
    """`folder` and those above it, but for partitions. What a hidden one holds is no table's."""
    host, path = split_uri(folder)
    names = path.rstrip("/").split("/")
    while names:
        if "=" not in names[-1]:
            yield host + "/".join(names)
            if names[-1].startswith(("_", ".")):
                return
        names.pop()


def _is_log(spark: SparkSession, place: HadoopPath | None, uri: str) -> bool:
    with suppress(Exception):  # A user need not be allowed to look above the input.
        if place is not None and not place.on_same_system(uri).exists():
            return False
        files = Folder(spark, uri).files()
        if files is not None and uri.endswith("/metadata"):  # Saved stages have one too.
            return any(file.endswith(_ICEBERG_ENDINGS) for file in files.inputFiles())
        return files is not None
    return False
