"""Image files as rows: Spark lists and reads them, and Pillow decodes them on the executors."""

import posixpath
import re
from pathlib import Path

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.foreign.image_options import ImageOptions as ImageOptions
from sparknorm.spark.internals import has_plain_local_files
from sparknorm.spark.platform.hadoop_files import read_like
from sparknorm.spark.storage.paths import (
    InputFiles,
    can_show_hidden,
    files_of,
    hadoop_spelling,
    showing_hidden,
)

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read_images(spark: SparkSession, folder: str, *, labels: bool = False) -> DataFrame:
    """The columns `path` and `content` of the files in a folder and below it.

    With `labels`, the column `label` has the name of the folder that each file lies in, or null
    for a file directly in `folder`.

    A pretrained model takes `content` as it is. For any other net, pass an `ImageOptions` as
    `image=` to a stage, `module_udf` or `fit_statistics`.

    An empty image file gives a row, which follows `handleInvalid`. Of the names that start with
    "." or "_", only those of images are read, such as _DSC0001.JPG.
    A path that exists is taken literally, and any other as a pattern such as "photos/*.jpg".
    """
    found = InputFiles.at(spark, str(folder), IMAGE_ENDINGS)
    df = image_rows(spark, found)
    return df.withColumn("label", folder_label(found)) if labels else df


def image_rows(spark: SparkSession, found: InputFiles, *, recursive: bool = True) -> DataFrame:
    """The `path` and `content` of the files, with those that Spark's reader would pass over."""
    reader = spark.read.format("binaryFile").options(
        **found.options, **showing_hidden(IMAGE_ENDINGS)
    )
    scan = reader.load(found.path, recursiveFileLookup=str(recursive))
    df = scan.select("path", "content")
    if not can_show_hidden(spark):
        hidden = [url for url in found.hidden if url.lower().endswith(IMAGE_ENDINGS)]
        if not recursive and found.literal is not None:
            depth = _depth(found.literal, found.files + found.hidden)
            hidden = [url for url in hidden if len(re.split("/+", url)) == depth + 1]
        if hidden:
            df = df.union(read_like(scan, hidden).select("path", "content"))
    if empty := empty_images(scan):
        paths = sf.explode(sf.split(sf.lit("\0".join(empty)), "\0"))
        df = df.union(spark.range(1, numPartitions=1).select(paths, sf.lit("").cast("binary")))
    return df


def empty_images(scan: DataFrame) -> list[str]:
    """The images that `scan` lists, but gives no row for, as they have no bytes."""
    paths = [hadoop_spelling(url) for url in files_of(scan) if url.lower().endswith(IMAGE_ENDINGS)]
    if all(path.startswith("file:") for path in paths) and has_plain_local_files(scan.sparkSession):
        return [path for path in paths if not Path(path.removeprefix("file:")).stat().st_size]
    return sorted(set(paths) - {row.path for row in scan.select("path").collect()})


def folder_label(found: InputFiles) -> Column:
    """The name of the folder of each `path`, unless that is the folder which was read."""
    folders = sf.split("path", "/+")
    name = sf.element_at(folders, -2)
    urls = found.files + found.hidden
    if found.literal is None or not urls:
        return name
    return sf.when(sf.size(folders) > _depth(found.literal, urls) + 1, name)


def _depth(folder: str, files: list[str]) -> int:
    """How many parts of the files' URLs belong to `folder`, which may be a relative path."""
    shared = posixpath.commonprefix([re.split("/+", url)[:-1] for url in files])
    name = posixpath.basename(posixpath.abspath(folder))
    return max((i + 1 for i, part in enumerate(shared) if part == name), default=len(shared))
