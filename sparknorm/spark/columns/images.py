"""Image files as rows: Spark lists and reads them, and Pillow decodes them on the executors."""

import posixpath
import re

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.foreign.image_options import ImageOptions as ImageOptions
from sparknorm.spark.storage.paths import InputFiles

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read_images(spark: SparkSession, folder: str, *, labels: bool = False) -> DataFrame:
    """The columns `path` and `content` of the files in a folder and below it.

    With `labels`, the column `label` has the name of the folder that each file lies in, or null
    for a file directly in `folder`.

    A pretrained model takes `content` as it is. For any other net, pass an `ImageOptions` as
    `image=` to a stage, `module_udf` or `fit_statistics`.

    Spark skips empty files, and names that start with "." or "_";
    in a folder on the driver's machine, an image that is lost this way gives a warning.
    A path that exists is taken literally, and any other as a pattern such as "photos/*.jpg".
    """
    found = InputFiles.at(spark, str(folder))
    found.warn_of_passed_over(IMAGE_ENDINGS)
    reader = spark.read.format("binaryFile").options(**found.options, recursiveFileLookup="true")
    df = reader.load(found.path).select("path", "content")
    return df.withColumn("label", folder_label(found)) if labels else df


def folder_label(found: InputFiles) -> Column:
    """The name of the folder of each `path`, unless that is the folder which was read."""
    folders = sf.split("path", "/+")
    name = sf.element_at(folders, -2)
    if found.literal is None or not found.files:
        return name
    return sf.when(sf.size(folders) > _depth(found.literal, found.files) + 1, name)


def _depth(folder: str, files: list[str]) -> int:
    """How many parts of the files' URLs belong to `folder`, which may be a relative path."""
    shared = posixpath.commonprefix([re.split("/+", url)[:-1] for url in files])
    name = posixpath.basename(posixpath.abspath(folder))
    return max((i + 1 for i, part in enumerate(shared) if part == name), default=len(shared))
