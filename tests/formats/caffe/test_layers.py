"""The layers that exist for Caffe's sake, against references that share no code with them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm import nn
from sparknorm.errors import ConfigError, ShapeError, StateError
from sparknorm.formats import caffe
from tests.formats.caffe.support import opencv, repadded


@pytest.mark.parametrize("size", [1, 3, 11])
def test_lrn_agrees_with_torch(size, rng):
    x, g = rng.normal(size=(2, 3, 4, 2, 5))
    tensor = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.local_response_norm(tensor, size, 0.7, 0.6, 2)
    expected.backward(torch.tensor(g))
    layer = nn.LRN(size, 0.7, 0.6, 2)
    assert_allclose(layer.forward(x), expected.detach())
    assert_allclose(layer.backward(x, g), tensor.grad)


def detector(prior, detection):
    return f"""
        input: ["image", "features", "offsets", "scores"]
        layer {{ name: "priors" type: "PriorBox" bottom: "features" bottom: "image" top: "priors"
          prior_box_param {{ min_size: 12 variance: [0.1, 0.1, 0.2, 0.2] {prior} }} }}
        layer {{ name: "boxes" type: "DetectionOutput" bottom: ["offsets", "scores", "priors"]
          top: "boxes" detection_output_param {{ num_classes: 3 {detection} }} }}
    """


@pytest.mark.parametrize(
    ("prior", "per_pixel", "detection"),
    [
        (
            "max_size: 20 aspect_ratio: 2",
            4,
            "code_type: CENTER_SIZE nms_param { nms_threshold: 0.3 }",
        ),
        (
            "aspect_ratio: [2, 3] flip: false clip: true",
            3,
            "code_type: CORNER nms_param { nms_threshold: 0.1 top_k: 5 }",
        ),
        (
            "step_h: 6 step_w: 9 offset: 0.2",
            1,
            "code_type: CENTER_SIZE share_location: false nms_param { nms_threshold: 0.2 }",
        ),
        (
            "min_size: 18",
            2,
            "code_type: CENTER_SIZE clip: true nms_param { nms_threshold: 0.4 }",
        ),
    ],
)
def test_detections_agree_with_opencv_for_each_row(
    prior, per_pixel, detection, write, rng, targets
):
    shared = "" if "share_location" in detection else "share_location: true"
    common = f"keep_top_k: 15 confidence_threshold: 0.4 background_label_id: 0 {shared}"
    path = write(
        detector(prior if "clip" in prior else f"{prior} clip: false", f"{detection} {common}")
    )
    count = 12 * per_pixel
    x = {
        "image": np.zeros((3, 1, 30, 40), "f4"),
        "features": np.zeros((3, 1, 3, 4), "f4"),
        "offsets": rng.normal(0, 0.3, (3, count * (4 if shared else 12))).astype("f4"),
        "scores": rng.random((3, count * 3), "f4"),
    }
    net = caffe.load(path)
    caffe.save(net, *targets)
    y = net.predict(x)
    assert (y[:, :3, 2] > 0.4).all()
    assert_array_equal(caffe.load(*targets).predict(x), y)
    for row in range(3):
        for files in ((path, None), targets):
            (expected,) = opencv(*files, {name: part[row : row + 1] for name, part in x.items()})
            assert_allclose(y[row], repadded(expected[0, 0]), atol=1e-5)


def detect(boxes, scores, offsets=0.0, **options):
    boxes = np.array(boxes, float).reshape(1, 1, -1)
    priors = np.concatenate([boxes, np.full_like(boxes, 0.5)], axis=1)
    layer = nn.DetectionOutput(1, 3, background_label=None, **options)
    return layer.predict((np.full_like(boxes, offsets), np.array([scores]), priors))[0]


def test_unused_places_hold_minus_one():
    y = detect([[0, 0, 1, 1], [2, 2, 3, 3]], [0.005, 0.8])
    assert_allclose(y, [[0, 0, 0.8, 2, 2, 3, 3], [-1] * 7, [-1] * 7])


def test_the_adaptive_threshold_and_codes_that_opencv_lacks():
    boxes, scores = [[0, 0, 1, 1], [0, 0, 1, 0.7], [5, 5, 6, 6]], [0.9, 0.8, 0.7]
    assert_allclose(detect(boxes, scores, nms_threshold=0.8)[:, 2], scores)
    assert_allclose(detect(boxes, scores, nms_threshold=0.8, eta=0.8)[:, 2], [0.9, 0.7, -1])
    moved = detect([[0, 0, 2, 4]], [0.9], offsets=0.5, code_type="corner_size")
    assert_allclose(moved[0, 3:], [0.5, 1, 2.5, 5])
    raw = detect([[0, 0, 2, 4]], [0.9], 0.5, code_type="corner", variance_encoded_in_target=True)
    assert_allclose(raw[0, 3:], [0.5, 0.5, 2.5, 4.5])


def test_detections_have_no_gradient():
    layer, x = nn.DetectionOutput(2, 1), (np.ones((1, 4)), np.ones((1, 2)), np.ones((1, 2, 4)))
    y = layer.forward(x)
    with pytest.raises(StateError, match="has no gradient"):
        layer.backward(x, y)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (nn.Slice(2), [(1, 3)], "cannot be cut into 2 equal parts"),
        (nn.Slice([3]), [(1, 3)], r"cannot be cut at \(3,\)"),
        (nn.Slice(2, 0), [(2, 3)], "batch axis"),
        (nn.Crop(1, 2), [(1, 4), (1, 3)], "do not fit"),
        (nn.LRN(within_channel=True), [(1, 3)], "some pixels"),
        (nn.PriorBox([1]), [(1, 3), (1, 3)], "features, image"),
        (nn.DetectionOutput(2), [(1, 4), (1, 3), (1, 2, 4)], r"\[4, 2, 8\].*\[4, 3, 8\]"),
    ],
)
def test_wrong_shapes(layer, shapes, message):
    x = tuple(map(np.ones, shapes))
    with pytest.raises(ShapeError, match=message):
        layer.predict(x if layer.takes_several else x[0])


def test_wrong_settings():
    for build in (lambda: nn.LRN(4), lambda: nn.Slice([2, 2]), lambda: nn.PriorBox([1], [2, 3])):
        with pytest.raises(ConfigError):
            build()
