"""From the bytes of an image file to what a viewer shows: upright, opaque, 8 bits a channel."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image

from sparknorm.errors import DataError

# Pillow's other readers include one that runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
# The chunks and segments that say how a picture looks, and so have to stay.
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_JPEG_PICTURE = (b"Exif\0", b"Adobe")
_JPEG_METADATA, _JPEG_SCAN = range(0xE0, 0xF0), 0xDA


def as_shown(
    content: bytes,
    mode: str,
    *,
    background: Sequence[float],
    pixel_range: Sequence[float] | None,
    most_pixels: int,
) -> Image.Image | None:
    """The picture in Pillow's `mode`, or None if the file is unreadable."""
    image = _loaded(content, most_pixels) or _loaded(_without_metadata(content), most_pixels)
    if image is None:
        return None
    turn = _turn(image)
    if image.mode == "F" and not np.isfinite(np.asarray(image)).all():
        return None
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_eight_bits(image, pixel_range)
    try:
        if image.has_transparency_data:
            red, green, blue = np.broadcast_to(background, 3).round().astype(int).tolist()
            ground = Image.new("RGBA", image.size, (red, green, blue, 255))
            image = Image.alpha_composite(ground, image.convert("RGBA"))
        image = image.convert(mode)
    except ValueError:  # Pillow opens some colour spaces that it cannot convert.
        return None
    return image if turn is None else image.transpose(turn)


def _loaded(content: bytes, most_pixels: int) -> Image.Image | None:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > most_pixels:
            return None
        image.load()
    except Exception:  # Pillow's readers raise many types for a damaged file.
        return None
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged EXIF data does not harm the pixels.
        return None


def _without_metadata(content: bytes) -> bytes:
    """Pillow refuses a whole PNG or JPEG file for one damaged comment or colour profile."""
    if content.startswith(_PNG_START):
        kept, at = [_PNG_START], len(_PNG_START)
        while at < len(content):
            end = at + 12 + int.from_bytes(content[at : at + 4])
            if content[at + 4 : at + 8] in _PNG_PICTURE:
                kept.append(content[at:end])
            at = end
        return b"".join(kept)
    if content.startswith(_JPEG_START):
        kept, at = [_JPEG_START], len(_JPEG_START)
        while at + 4 < len(content) and content[at] == 0xFF and content[at + 1] != _JPEG_SCAN:
            end = at + 2 + int.from_bytes(content[at + 2 : at + 4])
            if content[at + 1] not in _JPEG_METADATA or content.startswith(_JPEG_PICTURE, at + 4):
                kept.append(content[at:end])
            at = end
        return b"".join([*kept, content[at:]])
    return content


def _in_eight_bits(image: Image.Image, pixel_range: Sequence[float] | None) -> Image.Image:
    """Pillow's own conversion would clip deep pixels at 255."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if pixel_range is not None:
        if image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
            values = values.view(np.uint32)  # Pillow has only signed integers of 32 bits.
        black, white = pixel_range
        levels = np.clip(
            (values.astype(np.float64) - black) / (white - black) * 255, 0, 255
        ).round()
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow stretches a PGM file's range to 16 bits, but leaves a 12-bit TIFF as it is.
        levels = values >> (tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 stands for white
            levels = 255 - levels
    else:
        raise DataError(
            f"an image holds {'floats' if image.mode == 'F' else 'integers'} from {values.min():g} "
            f"to {values.max():g}, and does not say which are black and white; set pixel_range"
        )
    gray = Image.fromarray(levels.astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return gray
