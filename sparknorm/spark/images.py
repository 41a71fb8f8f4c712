"""Image files as rows: Spark lists and reads them, and Pillow decodes them on the executors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError, DataError
from sparknorm.spark.paths import InputFiles

MAX_PIXELS = 120_000_000
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def _per_channel(value: Any) -> Any:
    return checks.sequence(checks.number())(value if isinstance(value, list | tuple) else [value])


def _colour(value: Any) -> Any:
    levels = checks.sequence(checks.number(0, 255))(_per_channel(value))
    if len(levels) not in (1, 3):
        raise checks.ExpectedError("a gray level, or red, green and blue")
    return levels


@dataclass(frozen=True)
class ImageOptions(Record):
    """How a binary column of image files becomes float32 tensors (channels, height, width).

    A value is (pixel - mean) * scale, where pixels run from 0 to 255.

    Args:
        size: (height, width), or one number for both.
        channel_order: "rgb", "bgr" (most Caffe models) or "gray".
        mean: One number, or one for each channel in that order. So is `scale`.
        resize_shorter: Keep the aspect ratio: bring the shorter side to this length, then cut
            `size` from the centre. By default the whole image is stretched to `size`.
        interpolation: "bilinear", "bicubic" or "nearest".
        background: The colour behind transparent pixels, from 0 to 255: a gray level, or red,
            green and blue. It is white by default.
        pixel_range: The values of black and white in gray images of more than 8 bits. TIFF files
            of floats, or of signed or 32-bit integers, need it. Values beyond it are clipped.
            A PGM file's values count from 0 to 65535, whatever maximum it states.
        channels_last: Give (height, width, channels), as nets from Keras and TensorFlow expect.
    """

    size: tuple[int, int] = setting(checks.pair(checks.integer(1)))
    channel_order: str = setting(checks.one_of("rgb", "bgr", "gray"), "rgb")
    mean: tuple[float, ...] = setting(_per_channel, (0.0,))
    scale: tuple[float, ...] = setting(_per_channel, (1.0,))
    resize_shorter: int | None = setting(checks.optional(checks.integer(1)), None)
    interpolation: str = setting(checks.one_of("bilinear", "bicubic", "nearest"), "bilinear")
    background: tuple[float, ...] = setting(_colour, (255.0,))
    pixel_range: tuple[float, float] | None = setting(
        checks.optional(checks.sequence(checks.number(), 2)), None
    )
    channels_last: bool = setting(checks.flag, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {len(self.mean), len(self.scale)} <= {1, self._channels}:
            raise ConfigError(f"ImageOptions: mean and scale take 1 or {self._channels} values")
        if self.resize_shorter is not None and self.resize_shorter < max(self.size):
            raise ConfigError(f"ImageOptions: resize_shorter must be at least {max(self.size)}")
        if self.pixel_range is not None and self.pixel_range[0] == self.pixel_range[1]:
            raise ConfigError("ImageOptions: pixel_range needs two different values")

    @property
    def _channels(self) -> int:
        return 1 if self.channel_order == "gray" else 3

    @property
    def shape(self) -> Shape:
        return (*self.size, self._channels) if self.channels_last else (self._channels, *self.size)

    def decode(self, content: bytes) -> Array | None:
        """As `read`, but it gives None for every file that yields no tensor, whatever the cause."""
        try:
            return self.read(content)
        except DataError:
            return None

    def read(self, content: bytes) -> Array | None:
        """The tensor of one file, turned upright by its EXIF tag, or None if it is unreadable.

        Raises:
            DataError: If the file is sound, but needs a `pixel_range`.
        """
        from PIL import Image

        from sparknorm.spark.image_files import as_shown

        image = as_shown(
            content,
            "L" if self.channel_order == "gray" else "RGB",
            background=self.background,
            pixel_range=self.pixel_range,
            most_pixels=MAX_PIXELS,
        )
        if image is None:
            return None
        height, width = self.size
        box = (0.0, 0.0, float(image.width), float(image.height))
        if self.resize_shorter is not None:
            zoom = min(image.size) / self.resize_shorter
            left, top = (image.width - width * zoom) / 2, (image.height - height * zoom) / 2
            box = (max(left, 0), max(top, 0), min(box[2] - left, box[2]), min(box[3] - top, box[3]))
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)
        pixels = np.asarray(image, np.float32).reshape(height, width, -1)
        pixels = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        mean, scale = np.array(self.mean, np.float32), np.array(self.scale, np.float32)
        values = np.asarray((pixels - mean) * scale)
        return values if self.channels_last else values.transpose(2, 0, 1)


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
