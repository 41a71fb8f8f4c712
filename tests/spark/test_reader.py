"""Arrow columns to tensors and back, without a JVM."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pyspark.ml.linalg import Vectors

from sparknorm import nn
from sparknorm.errors import ConfigError, DataError, SchemaError, ShapeError
from sparknorm.frames.from_pandas import to_arrow
from sparknorm.frames.outputs import Output
from sparknorm.frames.reader import TILE_BYTES, ColumnSpec, Reader
from sparknorm.frames.scorer import Scorer, column_per_tensor
from sparknorm.frames.streaming import scored_tiles
from sparknorm.spark import ImageOptions

FLOATS = pa.list_(pa.float32())


def read(column, **spec):
    return Reader(ColumnSpec(("x",), **spec)).read(column)


def test_dense_floats_are_viewed_not_copied():
    values = np.arange(12, dtype=np.float32)
    column = pa.ListArray.from_arrays(np.arange(0, 13, 3, dtype=np.int32), values).slice(1)
    x, _ = read(column)
    assert np.shares_memory(x, values)
    assert_array_equal(x, values[3:].reshape(3, 3))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "null row"),
        ([1, None], "null element"),
        ([np.nan, 1], "NaN"),
        ([1, -np.inf], "infinity"),
    ],
)
def test_an_invalid_row_is_named_or_masked(bad, cause):
    column = pa.array([[1, 2], bad, [3, 4]], FLOATS)
    with pytest.raises(DataError, match=f"column 'x' .*{cause}"):
        read(column)
    x, valid = read(column, strict=False)
    assert (x.tolist(), valid.tolist()) == ([[1, 2], [3, 4]], [True, False, True])


def test_the_largest_finite_values_are_valid():
    assert read(pa.array([[3e38, 3e38]], FLOATS)).valid.all()


def test_wrong_lengths_are_caught_when_their_total_fits():
    with pytest.raises(DataError, match="'x' has a row of length 1, where 2"):
        read(pa.array([[1, 2], [3], [4, 5, 6]], FLOATS), strict=False)
    with pytest.raises(DataError, match="inner array of length 3, where 1"):
        read(pa.array([[[1], [2, 3, 4]]], pa.list_(FLOATS)))
    with pytest.raises(DataError, match="length 2, where 6"):
        read(pa.array([[1, 2]], FLOATS), shape=(2, 3))


def test_a_later_batch_must_match_the_first():
    reader = Reader(ColumnSpec(("x",)))
    reader.read(pa.array([[1, 2]], FLOATS))
    with pytest.raises(DataError, match="length 3, where 2"):
        reader.read(pa.array([[1, 2, 3]], FLOATS))


def test_null_inner_arrays_are_invalid_rows():
    column = pa.array([[None, None], [[1], None], [[1], [2]]], pa.list_(FLOATS))
    tiles = list(Reader(ColumnSpec(("x",), strict=False)).tiles(column))
    assert np.concatenate([tile.valid for tile in tiles]).tolist() == [False, False, True]
    assert tiles[-1].x.tolist() == [[[1], [2]]]


def test_text_is_refused():
    with pytest.raises(SchemaError, match="string values"):
        read(pa.array([["1"]]))


def test_wide_sparse_rows_are_made_dense_a_few_at_a_time():
    column = to_arrow(pd.Series([Vectors.sparse(100_000, {i: 1.0}) for i in range(50)]))
    tiles = list(Reader(ColumnSpec(("x",))).tiles(column))
    assert max(tile.x.nbytes for tile in tiles) <= 8 * TILE_BYTES
    assert np.concatenate([tile.x.argmax(axis=1) for tile in tiles]).tolist() == list(range(50))


@given(
    st.lists(
        st.none() | st.lists(st.sampled_from([0.0, 1.5, -2.0]), min_size=3, max_size=3), min_size=1
    ),
    st.sampled_from(["array<float>", "array<double>", "vector"]),
)
def test_what_is_written_reads_back(rows, kind):
    valid = np.array([row is not None for row in rows])
    values = np.array([row for row in rows if row is not None]).reshape(-1, 3)
    x, found = read(Output("y", kind).encode(values, valid), strict=False)
    assert_array_equal(found, valid)
    assert_array_equal(x.reshape(-1, 3), values)


def png(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def test_image_options(rng):
    pixels = rng.integers(0, 256, (4, 6, 3), np.uint8)
    options = ImageOptions((4, 6), "bgr", mean=[1, 2, 3], scale=0.5)
    assert_allclose(
        options.decode(png(pixels)), ((pixels[..., ::-1] - [1, 2, 3]) / 2).transpose(2, 0, 1)
    )
    centre = ImageOptions(4, resize_shorter=4).decode(png(pixels))
    assert_array_equal(centre, pixels[:, 1:5].transpose(2, 0, 1))
    assert ImageOptions(1, "gray").decode(png(np.full((2, 2), 0x8000, np.uint16))).item() == 128
    with pytest.raises(ConfigError, match="1 or 3 values"):
        ImageOptions(4, mean=[1, 2])


def test_images_are_turned_upright(rng):
    pixels = rng.integers(0, 256, (2, 2), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    assert_array_equal(
        ImageOptions(2, "gray").decode(png(pixels, exif=exif))[0], pixels[::-1, ::-1]
    )


def test_an_unreadable_image_is_an_invalid_row():
    good = png(np.zeros((8, 8), np.uint8))
    column = pa.array([good, b"not an image", good[:45]])
    assert read(column, image=ImageOptions(2), strict=False).valid.tolist() == [True, False, False]
    with pytest.raises(DataError, match="not a readable image"):
        read(column, image=ImageOptions(2))


def scored(net, columns, **spec):
    outputs = [Output("y", "array<float>")]
    scorer = Scorer(net, ColumnSpec(("x",), **spec), outputs, column_per_tensor, "numpy")
    return [row for (tile,) in scored_tiles(scorer, columns) for row in tile.to_pylist()]


@given(st.lists(st.none() | st.lists(st.integers(-9, 9), min_size=1, max_size=3)), st.integers(0))
def test_rows_of_any_length_are_scored_however_they_are_split(rows, cut):
    column, cut = pa.array(rows, FLOATS), cut % (len(rows) + 1)
    found = scored(nn.MulConstant(2), [column[:cut], column[cut:]], strict=False)
    assert found == [row and [2 * value for value in row] for row in rows]


def test_a_net_or_a_shape_that_fixes_the_length_refuses_another():
    column = pa.array([[1, 2], [3], [4, 5, 6]], FLOATS)
    for net, shape in [(nn.Linear(2, 1), None), (nn.Normalize(), (2,))]:
        with pytest.raises(DataError, match="'x' has a row of length 1, where 2"):
            scored(net, [column], shape=shape)
    with pytest.raises(ShapeError, match=r"'x'.* 2 .* 1"):
        scored(nn.Linear(2, 1), [column[1:]])
