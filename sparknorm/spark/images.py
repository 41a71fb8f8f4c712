"""Image files as rows: Spark lists and reads them, and Pillow decodes them on the executors."""

from pyspark.sql import DataFrame, SparkSession

from sparknorm.foreign.image_options import ImageOptions as ImageOptions
from sparknorm.spark.paths import InputFiles

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read_images(spark: SparkSession, folder: str) -> DataFrame:
    """The columns `path` and `content` of the files in a folder and below it.

    Pass `content` with an `ImageOptions` as `image=` to a stage, `module_udf` or
    `fit_statistics`. Spark skips empty files, and names that start with "." or "_";
    in a folder on the driver's machine, an image that is lost this way gives a warning.
    A path that exists is taken literally, and any other as a pattern such as "photos/*.jpg".
    """
    found = InputFiles.at(spark, str(folder))
    found.warn_of_passed_over(IMAGE_ENDINGS)
    reader = spark.read.format("binaryFile").options(**found.options, recursiveFileLookup="true")
    return reader.load(found.path).select("path", "content")
