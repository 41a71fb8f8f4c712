import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparknorm.formats import caffe
from sparknorm.ml import ModuleTransformer
from tests.formats.caffe.support import DATA, RECORDINGS, recording


def transformed(spark, net, x, partitions):
    """The output column, in the order of `x`."""
    rows = [(index, row.ravel().tolist()) for index, row in enumerate(x)]
    table = spark.createDataFrame(rows, "id int, pixels array<float>").coalesce(partitions)
    stage = ModuleTransformer(module=net, inputCol="pixels", outputCol="y", inputShape=x.shape[1:])
    return [row.y for row in sorted(stage.transform(table).select("id", "y").collect())]


def slow_if_large(name):
    is_large = name.startswith(("retinaface", "yufacedetect"))
    return pytest.param(name, marks=[pytest.mark.slow] if is_large else [])


@pytest.mark.parametrize("name", [slow_if_large(name) for name in RECORDINGS])
def test_recorded_outputs(spark, name):
    files, x, expected = recording(name)
    (y,) = transformed(spark, caffe.load(*files, outputs=list(expected)), x, 1)
    for key, wanted in expected.items():
        got = y[key] if len(expected) > 1 else y
        assert_allclose(got, wanted.ravel(), atol=1e-4, rtol=0, err_msg=key)


def test_a_detector_gives_each_row_its_own_boxes(spark):
    files, x, expected = recording("yufacedetect_v1.opencv")
    net, images = caffe.load(*files), np.concatenate([x[..., ::-1], x])
    y = np.reshape(transformed(spark, net, images, 1), (2, 50, 7))
    assert_allclose(y[1:2], expected["detection_out"], atol=1e-4)
    assert_allclose(y[:1], net.predict(images[:1]), atol=1e-4)
    assert not np.allclose(y[0], y[1])


@pytest.mark.slow
def test_caffes_predictions_with_batch_norm(spark):
    net = caffe.load(DATA / "fmnist_bn_deploy.prototxt", DATA / "fmnist_bn_iter600.caffemodel")
    with np.load(DATA / "fmnist_bn.caffe.npz") as recorded:
        y = transformed(spark, net, recorded["test_x_u8"] / 255, 3)
        assert_allclose(y, recorded["prob"], atol=1e-4)
