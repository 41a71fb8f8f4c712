"""Image files as rows: Spark lists and reads them, and Pillow decodes them on the executors."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError

# Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 120_000_000


def _per_channel(value: Any) -> Any:
    return checks.sequence(checks.number())(value if isinstance(value, list | tuple) else [value])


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
    """

    size: tuple[int, int] = setting(checks.pair(checks.integer(1)))
    channel_order: str = setting(checks.one_of("rgb", "bgr", "gray"), "rgb")
    mean: tuple[float, ...] = setting(_per_channel, (0.0,))
    scale: tuple[float, ...] = setting(_per_channel, (1.0,))
    resize_shorter: int | None = setting(checks.optional(checks.integer(1)), None)
    interpolation: str = setting(checks.one_of("bilinear", "bicubic", "nearest"), "bilinear")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {len(self.mean), len(self.scale)} <= {1, self.shape[0]}:
            raise ConfigError(f"ImageOptions: mean and scale take 1 or {self.shape[0]} values")
        if self.resize_shorter is not None and self.resize_shorter < max(self.size):
            raise ConfigError(f"ImageOptions: resize_shorter must be at least {max(self.size)}")

    @property
    def shape(self) -> Shape:
        return (1 if self.channel_order == "gray" else 3, *self.size)

    def decode(self, content: bytes) -> Array | None:
        """The tensor of one file, turned upright by its EXIF tag, or None if it is unreadable."""
        from PIL import Image, ImageOps

        try:
            opened = Image.open(io.BytesIO(content), formats=_FORMATS)
            if opened.width * opened.height > MAX_PIXELS:
                return None
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # convert() would clip these at 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("L" if self.channel_order == "gray" else "RGB")
        except Exception:  # Pillow's readers raise many types for a damaged file.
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
        return np.asarray((pixels - mean) * scale).transpose(2, 0, 1)


def read_images(spark: SparkSession, folder: str) -> DataFrame:
    """The columns `path` and `content` of the files in a folder and below it.

    Pass `content` with an `ImageOptions` as `image=` to a stage, `module_udf` or
    `fit_statistics`. Spark skips empty files, and names that start with "." or "_".
    """
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    return reader.load(str(folder)).select("path", "content")
