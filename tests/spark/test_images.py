"""Image files give what a viewer shows."""

import io

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

from sparknorm.errors import DataError
from sparknorm.frames.reader import ColumnSpec, Reader
from sparknorm.spark import ImageOptions, read_images

RAMP = np.linspace(0, 1, 16).reshape(4, 4)
LEVELS = (RAMP * 255).round().astype(np.uint8)
DEEP = (RAMP * 65535).round().astype(np.uint16)


def saved(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def gray(content, **options):
    return ImageOptions(4, "gray", **options).read(content)[0]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(saved(DEEP), id="PNG"),
        pytest.param(saved(DEEP, "TIFF"), id="TIFF"),
        pytest.param(saved(DEEP.astype(">u2"), "TIFF"), id="big-endian TIFF"),
        pytest.param(b"P5 4 4 65535\n" + DEEP.astype(">u2").tobytes(), id="PGM"),
        pytest.param(b"P5 4 4 4095\n" + (DEEP >> 4).astype(">u2").tobytes(), id="12-bit PGM"),
    ],
)
def test_a_deep_image_that_states_its_range_gives_the_ramp(content):
    assert_allclose(gray(content), LEVELS, atol=1)


@pytest.mark.parametrize(("dtype", "span"), [(np.float32, (0, 1)), (np.int32, (-3000, 3000))])
def test_any_other_asks_for_the_range_even_where_invalid_rows_are_skipped(dtype, span):
    content = saved(np.interp(RAMP, (0, 1), span).astype(dtype), "TIFF")
    assert_allclose(gray(content, pixel_range=span), LEVELS, atol=1)
    options = ImageOptions(4, "gray")
    spec = ColumnSpec(("x",), shape=options.shape, image=options, strict=False)
    with pytest.raises(DataError, match="set pixel_range"):
        Reader(spec).read(pa.array([content]))


@pytest.mark.parametrize("hidden", [0, 90])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_show_the_background(mode, hidden):
    mark = np.eye(4, dtype=np.uint8)
    if mode == "P":
        image = Image.frombytes("P", (4, 4), mark.tobytes())
        image.putpalette([hidden] * 3 + [0] * 3)
        content = saved(image, "GIF", transparency=0)
    else:
        content = saved(np.dstack([(1 - mark) * hidden] * (len(mode) - 1) + [mark * 255]))
    assert_array_equal(gray(content), (1 - mark) * 255)
    coloured = ImageOptions(4, "bgr", background=(10, 20, 30)).read(content)
    assert coloured[:, 0, 1].tolist() == [30, 20, 10]


def test_damaged_metadata_leaves_the_pixels():
    (notes := PngImagePlugin.PngInfo()).add_text("Comment", "sound")
    assert_array_equal(gray(saved(LEVELS, pnginfo=notes).replace(b"sound", b"wound")), LEVELS)
    assert_array_equal(gray(saved(LEVELS, exif=b"Exif\0\0damaged")), LEVELS)
    jpeg = saved(LEVELS, "JPEG")
    short_profile = b"\xff\xe2\x00\x0eICC_PROFILE\0"
    assert_array_equal(gray(jpeg[:2] + short_profile + jpeg[2:]), gray(jpeg))


def test_damaged_pixels_are_unreadable(rng):
    content = saved(rng.integers(0, 256, (32, 32), np.uint8))
    assert ImageOptions(4).read(content[: len(content) // 2]) is None


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_an_image_is_turned_upright_once(kind):
    (exif := Image.Exif())[0x0112] = 6
    assert_array_equal(gray(saved(LEVELS, kind, exif=exif)), np.rot90(LEVELS, -1))


def test_channels_last_gives_the_pixels_as_stored(rng):
    pixels = rng.integers(0, 256, (4, 6, 3), np.uint8)
    options = ImageOptions((4, 6), channels_last=True)
    spec = ColumnSpec(("x",), shape=options.shape, image=options)
    assert_array_equal(Reader(spec).read(pa.array([saved(pixels)])).x, [pixels])


def test_names_that_hadoop_would_take_for_syntax_are_read(spark, tmp_path):
    (folder := tmp_path / "shots [1]").mkdir()
    names = ["cam 10:15:00.png", "{a,b}*.png"]
    for name in names:
        (folder / name).write_text(name)
    assert sorted(row.content.decode() for row in read_images(spark, folder).collect()) == names


@pytest.mark.oldest
@pytest.mark.parametrize("is_remote", [False, True])
def test_hidden_and_empty_images_give_rows(spark, tmp_path, store, is_remote):
    images = {"cat/a 1%.png": "a", "cat/_DSC1.JPG": "b", "dog/.c.png": "c", "dog/_e.png": ""}
    images["dog/e 1.png"] = ""
    others = ["cat/._a.png", "_SUCCESS", ".DS_Store", "_tmp/a.png", ".trash/_a.png", ".x.png.crc"]
    for name, content in (images | dict.fromkeys(others, "x")).items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(content)
    folder = f"{store if is_remote else tmp_path}/in"
    rows = read_images(spark, folder, labels=True).collect()
    found = [(f"{r.label}/{r.path.rpartition('/')[2]}", r.content.decode()) for r in rows]
    assert sorted(found) == sorted(images.items())
    assert [row.content for row in read_images(spark, f"{folder}/c*/*.JPG").collect()] == [b"b"]
