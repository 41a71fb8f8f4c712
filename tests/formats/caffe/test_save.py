import re

import pytest
from numpy.testing import assert_allclose

from sparknorm import nn
from sparknorm.core.context import map_arrays
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats import caffe
from sparknorm.formats.caffe.exporters import EXPORTERS
from tests.formats.caffe.support import RECORDINGS, by_name, opencv, recording, repadded
from tests.nn.layer_table import IMAGES, TABLE, Row

ROWS = TABLE | {
    "pool_floor": Row(lambda: nn.MaxPool(2), IMAGES),
    "pool_floor_exact": Row(lambda: nn.AvgPool((2, 1), padding=(1, 0)), IMAGES),
    "pool_ceil_gaps": Row(lambda: nn.MaxPool(1, 3, rounding="ceil"), IMAGES),
    "same_odd": Row(lambda: nn.Convolution(4, 2, 3, padding="same", dilation=2), IMAGES),
    "depthwise_even": Row(lambda: nn.Convolution(4, 4, 3, 2, 1, groups=4), IMAGES),
    "add_scaled": Row(lambda: nn.Add([1, -2]), [IMAGES, IMAGES]),
    "multiply_alike": Row(nn.Multiply, [IMAGES, IMAGES]),
    "clip_above": Row(lambda: nn.Clip(high=0.5)),
    "bn_last": Row(lambda: nn.BatchNorm(5, channel_axis=-1), IMAGES),
    "normalize_across_l2": Row(lambda: nn.Normalize(across_spatial=True, scale=2), IMAGES),
}
REFUSED = {
    "add": "inputs of one shape",
    "avg_pool": "counts the padding",
    "clamped_normalize": "cannot clamp",
    "convolution_same": "both sides",
    "depthwise": "both sides",
    "normalize_across": "only p=2",
    "normalize_half": "only p=2",
    "normalize_l1": "only p=2",
    "normalize_max": "only p=2",
}


def unread_tops(prototxt):
    """The layers that write the net's outputs."""
    layers = caffe.read_prototxt(prototxt)["layer"]
    read = {bottom for layer in layers for bottom in layer.get("bottom", [])}
    return {layer["top"][0]: layer["name"][0] for layer in layers if layer["top"][0] not in read}


def as_graph(module, x):
    """A graph with an input for each array and an output for each result, and its input."""
    if isinstance(module, nn.Graph):
        return module, dict(zip(module.inputs, x if isinstance(x, tuple) else (x,), strict=True))
    if not isinstance(x, tuple):
        return module, {"data": x}
    inputs = {f"in{i}": part for i, part in enumerate(x)}
    return nn.Graph(list(inputs)).add(module), inputs


def is_foreign(layer):
    """Caffe's set of layers is closed, so a new one of ours is refused by name."""
    return type(layer) not in (*EXPORTERS, nn.Sequential, nn.Graph)


def listed(y):
    return list(y.values()) if isinstance(y, dict) else list(y) if isinstance(y, tuple) else [y]


@pytest.mark.parametrize("row", [row for row in ROWS if row != "detection_output"])
def test_opencv_and_load_run_what_is_saved(row, targets):
    module, x = ROWS[row].sample()
    net, inputs = as_graph(module, x)
    shapes = {name: part.shape[1:] for name, part in inputs.items()}
    if foreign := [layer.label for layer in module.modules().values() if is_foreign(layer)]:
        with pytest.raises(FormatError, match=f"{foreign[0]}.*Caffe has no such layer"):
            caffe.save(net, *targets, shapes)
        return
    if row in REFUSED:
        with pytest.raises(FormatError, match=REFUSED[row]):
            caffe.save(net, *targets, shapes)
        return
    caffe.save(net, *targets, shapes)
    x = map_arrays(lambda part: part.astype(float), x)  # so that only OpenCV rounds
    y = net.predict(x)
    if isinstance(y, dict):
        theirs = opencv(*targets, inputs, [unread_tops(targets[0])[name] for name in y])
        reloaded = caffe.load(*targets).predict(x)
        assert reloaded.keys() == y.keys()
        reloaded = {name: reloaded[name] for name in y}
    else:
        theirs = opencv(*targets, inputs, tops=len(listed(y)))
        reloaded = caffe.load(*targets).predict(x)
    for expected, from_opencv, again in zip(listed(y), theirs, listed(reloaded), strict=True):
        assert_allclose(again, expected, atol=1e-5)
        # OpenCV gives the priors once for a batch.
        assert_allclose(from_opencv, expected[: 1 if row == "prior_box" else None], atol=1e-5)


def test_every_layer_that_caffe_can_load_has_an_exporter():
    assert len(EXPORTERS.keys() & {getattr(nn, name) for name in nn.__all__}) == 38


@pytest.mark.parametrize("name", [name for name in RECORDINGS if name.endswith("opencv")])
def test_real_models_survive_a_round_trip(name, targets):
    files, x, expected = recording(name)
    net = caffe.load(*files, outputs=list(expected))
    caffe.save(net, *targets, x.shape[1:])
    again = caffe.load(*targets)
    ours, layers = by_name(again, again.predict(x)), unread_tops(targets[0])
    theirs = opencv(*targets, {"data": x}, [layers[key] for key in expected])
    for (key, wanted), got in zip(expected.items(), theirs, strict=True):
        assert_allclose(repadded(got[0]) if key == "detection_out" else got, wanted, atol=1e-4)
        assert_allclose(ours[key], wanted, atol=1e-4)
    assert caffe.audit(caffe.load(*files), files[0]).findings == ()


def test_without_an_input_shape(targets, rng):
    net = nn.Sequential(
        nn.Convolution(3, 4, 3, name="twin"),
        nn.BatchNorm(4, name="twin"),
        nn.MaxPool(2),
        nn.Flatten(),
        nn.Linear(16, 2),
        nn.LogSoftmax(),
    )
    x = rng.normal(size=(2, 3, 7, 7)).astype("f4")
    caffe.save(net, *targets)
    assert_allclose(opencv(*targets, {"data": x})[0], net.predict(x), atol=1e-5)
    assert_allclose(caffe.load(*targets).predict(x), net.predict(x), atol=1e-5)
    with pytest.raises(FormatError, match="only with input_shape"):
        caffe.save(nn.BatchNorm(2, channel_axis=-1), *targets)


def test_forks_fields_are_written_only_where_needed(targets):
    for size, needed in ((4, False), (5, True)):
        caffe.save(nn.MaxPool(2), *targets, (1, size, size))
        assert ("ceil_mode" in targets[0].read_text()) == needed


@pytest.mark.parametrize("bias_corrected", [False, True])
def test_training_goes_on_alike_after_a_round_trip(bias_corrected, targets, rng):
    shared = nn.Linear(3, 3, name="fc").set_multipliers("bias", lr_mult=2, decay_mult=0)
    net = nn.Sequential(shared, nn.BatchNorm(3, bias_corrected=bias_corrected, name="bn"), shared)
    first, second = rng.normal(size=(2, 6, 3))
    net.forward(first)
    caffe.save(net, *targets, (3,))
    again = caffe.load(*targets, phase="TRAIN")
    assert again[0] is again[-1]
    assert again["fc"] == shared
    assert caffe.audit(net, targets[0]).findings == ()
    assert_allclose(again.forward(second), net.forward(second), atol=1e-6)
    assert_allclose(again["bn"].running_var, net["bn"].running_var, rtol=1e-6)


class Cube(nn.ReLU):
    def apply(self, x, ctx):
        return x**3, lambda g: 3 * g * x**2


def test_one_error_lists_what_caffe_lacks_and_nothing_is_written(targets):
    net = nn.Sequential(
        nn.Normalize(1), nn.ReLU(), nn.Sequential(Cube(), nn.MaxPool(2, dilation=2))
    )
    with pytest.raises(FormatError) as caught:
        caffe.save(net, *targets, (2, 8, 8))
    assert re.findall(r"(\w+) at ([\d.]+):", str(caught.value)) == [
        ("Normalize", "0"),
        ("Cube", "2.0"),
        ("MaxPool", "2.1"),
    ]
    assert not list(targets[0].parent.iterdir())


def test_a_bad_path_leaves_the_other_file_alone(targets, tmp_path):
    targets[1].write_bytes(b"old")
    with pytest.raises(FileNotFoundError):
        caffe.save(nn.ReLU(), tmp_path / "absent/net.prototxt", targets[1])
    with pytest.raises(IsADirectoryError):
        caffe.save(nn.ReLU(), tmp_path, targets[1])
    with pytest.raises(ConfigError, match="two paths"):
        caffe.save(nn.ReLU(), targets[1], targets[1])
    assert targets[1].read_bytes() == b"old"
