"""How an image file becomes a tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError, DataError

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 120_000_000
# Only a sliver grows to this many pixels when its shorter side is resized.
_MOST_RESIZED_PIXELS = 1 << 24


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
        interpolation: "bilinear", "bicubic", "nearest" or "lanczos".
        background: The colour behind transparent pixels, from 0 to 255: a gray level, or red,
            green and blue. It is white by default.
        pixel_range: The values of black and white in gray images of more than 8 bits. TIFF files
            of floats, or of signed or 32-bit integers, need it. Values beyond it are clipped.
            A PGM file's values count from 0 to 65535, whatever maximum it states.
        channels_last: Give (height, width, channels), as nets from Keras and TensorFlow expect.
        crop_rounding: Resize to whole pixels first, and start the cut at a whole pixel: "down"
            as transformers does, or "nearest" as torchvision and timm do. By default the exact
            centre is resized.
        resize_to: Stretch the image to this (height, width), then cut `size` from the centre.
    """

    size: tuple[int, int] = setting(checks.pair(checks.integer(1)))
    channel_order: str = setting(checks.one_of("rgb", "bgr", "gray"), "rgb")
    mean: tuple[float, ...] = setting(_per_channel, (0.0,))
    scale: tuple[float, ...] = setting(_per_channel, (1.0,))
    resize_shorter: int | None = setting(checks.optional(checks.integer(1)), None)
    interpolation: str = setting(
        checks.one_of("bilinear", "bicubic", "nearest", "lanczos"), "bilinear"
    )
    background: tuple[float, ...] = setting(_colour, (255.0,))
    pixel_range: tuple[float, float] | None = setting(
        checks.optional(checks.sequence(checks.number(), 2)), None
    )
    channels_last: bool = setting(checks.flag, False)
    crop_rounding: str | None = setting(checks.optional(checks.one_of("down", "nearest")), None)
    resize_to: tuple[int, int] | None = setting(
        checks.optional(checks.pair(checks.integer(1))), None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {len(self.mean), len(self.scale)} <= {1, self._channels}:
            raise ConfigError(f"ImageOptions: mean and scale take 1 or {self._channels} values")
        if self.resize_shorter is not None and self.resize_shorter < max(self.size):
            raise ConfigError(f"ImageOptions: resize_shorter must be at least {max(self.size)}")
        if self.resize_to and (self.resize_shorter or np.less(self.resize_to, self.size).any()):
            raise ConfigError("ImageOptions: resize_to must cover size, without resize_shorter")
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
        from sparknorm.foreign.image_files import as_shown

        image = as_shown(
            content,
            "L" if self.channel_order == "gray" else "RGB",
            background=self.background,
            pixel_range=self.pixel_range,
            most_pixels=MAX_PIXELS,
        )
        if image is None:
            return None
        pixels = np.asarray(self._fitted(image), np.float32).reshape(*self.size, -1)
        pixels = pixels[..., ::-1] if self.channel_order == "bgr" else pixels
        mean, scale = np.array(self.mean, np.float32), np.array(self.scale, np.float32)
        values = np.asarray((pixels - mean) * scale)
        return values if self.channels_last else values.transpose(2, 0, 1)

    def _fitted(self, image: Image.Image) -> Image.Image:
        from PIL import Image

        (height, width), resampling = self.size, Image.Resampling[self.interpolation.upper()]
        whole = self.resize_to and self.resize_to[::-1]
        if self.resize_shorter is not None and self.crop_rounding:
            wide, high = (int(self.resize_shorter * side / min(image.size)) for side in image.size)
            whole = (wide, high) if wide * high <= _MOST_RESIZED_PIXELS else None
        if whole:
            rounded: Any = round if self.crop_rounding == "nearest" else int
            left, top = rounded((whole[0] - width) / 2), rounded((whole[1] - height) / 2)
            return image.resize(whole, resampling).crop((left, top, left + width, top + height))
        box = (0.0, 0.0, float(image.width), float(image.height))
        if self.resize_shorter is not None:
            zoom = min(image.size) / self.resize_shorter
            left, top = (image.width - width * zoom) / 2, (image.height - height * zoom) / 2
            box = (max(left, 0), max(top, 0), min(box[2] - left, box[2]), min(box[3] - top, box[3]))
        return image.resize((width, height), resampling, box)
