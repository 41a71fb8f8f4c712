import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm.errors import FormatError, SparknormWarning
from sparknorm.formats import caffe
from sparknorm.formats.caffe import layer_reader, loader
from tests.formats.caffe.support import (
    DATA,
    blob,
    field,
    model_bytes,
    net_text,
    with_mycaffe_trailer,
)

LINEAR = net_text('"InnerProduct" name: "fc" inner_product_param { num_output: 2 }', shape=(1, 3))
WEIGHT, BIAS = np.arange(6).reshape(2, 3) / 4, np.array([0.5, -1])
MEAN, VAR, GAMMA, BETA = np.array([[1.0, -2], [4, 0.25], [3, -1], [0.5, 2]])


@pytest.mark.parametrize("v1", [False, True])
@pytest.mark.parametrize(
    "form", ["float", "legacy", "double", "unpacked", "raw16", "raw32", "raw64"]
)
def test_every_form_of_blob(form, v1, write):
    net = caffe.load(write(LINEAR), write(model_bytes({"fc": [WEIGHT, BIAS]}, form, v1)))
    assert_array_equal(net["fc"].weight, WEIGHT)
    assert_array_equal(net["fc"].bias, BIAS)


@pytest.mark.parametrize(
    ("settings", "blobs", "encoding", "affine", "weight"),
    [
        ("", [MEAN * 8, VAR * 8, [8]], "float", False, 8),
        ("", [MEAN, VAR, [1]], "raw32", False, None),
        ("scale_bias: true eps: 1e-9", [MEAN, VAR, [7], GAMMA, BETA], "raw16", True, None),
        ("scale_filler { value: 1 }", [MEAN, VAR, [7], GAMMA, BETA], "float", True, None),
        ("", [GAMMA, BETA, MEAN, VAR, [7]], "legacy", True, None),
        ("scale_bias: True", [MEAN, VAR, [7, 7], GAMMA, BETA], "trailer", True, None),
        ("", [MEAN, VAR, [7, 7]], "trailer", False, None),
        ("engine: CAFFE scale_bias: True", [MEAN * 8, VAR * 8, [8, 1]], "trailer", False, 8),
    ],
    ids=["bvlc", "nv", "nv_affine", "nv_filler", "nv_0.15", "my_affine", "my_cudnn", "my_caffe"],
)
def test_batch_norm_dialects(settings, blobs, encoding, affine, weight, write, rng):
    content = model_bytes({"l0": blobs}, encoding)
    net = caffe.load(
        write(net_text(f'"BatchNorm" batch_norm_param {{ {settings} }}', shape=(1, 2))),
        write(with_mycaffe_trailer(content) if encoding == "trailer" else content),
        phase="TRAIN",
    )
    x = rng.normal(size=(5, 2))
    expected = (x - MEAN) / np.sqrt(VAR + 1e-5)
    assert_allclose(net.predict(x), expected * GAMMA + BETA if affine else expected, rtol=1e-7)
    net.forward(x)
    share = 0.001 if weight is None else 1 / (0.999 * weight + 1)
    assert_allclose(net["l0"].running_mean, MEAN + share * (x.mean(axis=0) - MEAN))


def test_a_weight_of_zero_gives_statistics_of_zero(write):
    text = net_text('"BatchNorm"', shape=(1, 2))
    layer = caffe.load(write(text), write(model_bytes({"l0": [MEAN, VAR, [0]]})))["l0"]
    assert_array_equal([layer.running_mean, layer.running_var], np.zeros((2, 2)))


def test_one_channel_takes_its_dialect_from_a_wider_layer(write):
    text = write(net_text('"BatchNorm"', shape=(1, 1)))
    narrow = {"l0": [[2], [3], [4], [5], [6]]}
    with pytest.raises(FormatError, match="order differs between forks"):
        caffe.load(text, write(model_bytes(narrow)))
    both = model_bytes(narrow | {"wide": [GAMMA, BETA, MEAN, VAR, [1]]})
    layer = caffe.load(text, write(both))["l0"]
    assert (layer.weight[0], layer.running_mean[0]) == (2, 4)


@pytest.mark.parametrize(
    ("settings", "blobs", "message"),
    [
        ("", [np.ones(3), np.ones(3), [1]], r"shape \(2,\).*\[\(3,\), \(3,\), \(1,\)\]"),
        ("scale_bias: true", [MEAN, VAR, [1]], "needs 5 blobs, but it has 3"),
        ("", [MEAN, VAR, [1], GAMMA, BETA], "needs 3 blobs, but it has 5"),
    ],
)
def test_batch_norm_blobs_that_fit_no_dialect(settings, blobs, message, write):
    text = net_text(f'"BatchNorm" batch_norm_param {{ {settings} }}', shape=(1, 2))
    with pytest.raises(FormatError, match=f"BatchNorm 'l0' .*{message}"):
        caffe.load(write(text), write(model_bytes({"l0": blobs})))


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ([WEIGHT.T, BIAS], "needs shape (2, 3) for blob 0, but it has shape (3, 2)"),
        ([WEIGHT], "needs shape (2,) for blob 1, but it is missing"),
        ([WEIGHT, BIAS, BIAS], "needs 2 blobs, but has 3"),
        ([blob(BIAS, shape=(2, 3)), BIAS], "has a blob of shape (2, 3) that holds 2 values"),
        ([blob(BIAS, shape=(2**40, 2**40)), BIAS], "that holds 2 values"),
        ([blob([1], shape=(1,) * 99), BIAS], "more than 32 axes"),
    ],
)
def test_mismatched_weights_name_the_layer_and_both_shapes(blobs, message, write):
    with pytest.raises(FormatError, match=rf"net\.caffemodel: .*'fc'.*{re.escape(message)}"):
        caffe.load(write(LINEAR), write(model_bytes({"fc": blobs})))


def test_a_layer_without_weights_is_new_only_in_training(write):
    files = write(LINEAR), write(model_bytes({"old_fc": [WEIGHT, BIAS]}))
    with pytest.raises(FormatError, match="no weights for fc"):
        caffe.load(*files)
    with pytest.warns(SparknormWarning, match="no weights for fc"):
        assert not caffe.load(*files, phase="TRAIN")["fc"].weight.any()


def test_copies_of_one_layers_blobs_count_towards_the_limit(write, monkeypatch):
    monkeypatch.setattr(loader, "WeightBudget", lambda: layer_reader.WeightBudget(values=8))
    layer, weights = LINEAR.splitlines()[1], write(model_bytes({"fc": [WEIGHT, BIAS]}))
    assert len(caffe.load(write(LINEAR + layer), weights)) == 2
    with pytest.raises(FormatError, match="weights beyond its caffemodel's"):
        caffe.load(write(LINEAR + layer * 2), weights)


def test_a_truncated_file_names_the_layer(write):
    content = (DATA / "fmnist_bn_iter10.caffemodel").read_bytes()
    with pytest.raises(FormatError, match=r"layer 'conv2' is truncated: .* of its [\d,]+ bytes"):
        caffe.load(DATA / "fmnist_bn_deploy.prototxt", write(content[:3000]))


def test_no_cut_goes_unnoticed(write):
    content, text = model_bytes({"fc": [WEIGHT, BIAS]}), write(LINEAR)
    for size in range(len(content)):
        with pytest.raises(FormatError, match=r"net\.caffemodel"):
            caffe.load(text, write(content[:size]))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_files_load_or_are_refused(write, changes):
    content = bytearray(model_bytes({"fc": [WEIGHT, BIAS]}))
    for place, value in changes:
        content[place % len(content)] = value
    try:
        net = caffe.load(write(LINEAR), write(bytes(content)))
    except FormatError:
        return
    assert net["fc"].weight.shape == (2, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89HDF\r\n", "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (LINEAR.encode(), "not a caffemodel"),
        (field(2, field(1, field(1, b"old"))), "V0 format"),
        (field(100, field(7, b"") * 1001), "more than 1,000 fields"),
        (field(1, b"") * 100_001, "more than 100,000 fields"),
    ],
    ids=range(6),
)
def test_other_files_are_named(content, message, write):
    with pytest.raises(FormatError, match=message):
        caffe.load(write(LINEAR), write(content))
