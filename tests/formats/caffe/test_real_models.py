import gzip
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparknorm.errors import FormatError
from sparknorm.formats import caffe
from tests.formats.caffe.support import (
    DATA,
    RECORDINGS,
    by_name,
    model_files,
    opencv,
    public,
    recording,
    shaken,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*apply its transforms")

FASHION = Path("/usr/share/datasets/fashion-mnist")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", RECORDINGS)
def test_recorded_outputs(name):
    files, x, expected = recording(name)
    net = caffe.load(*files, outputs=list(expected))
    assert caffe.input_shape(files[0]) == x.shape[1:]
    for key, y in by_name(net, net.predict(x)).items():
        assert y.shape == expected[key].shape
        assert_allclose(y, expected[key], atol=1e-4, rtol=0, err_msg=key)


def fashion_net():
    return caffe.load(DATA / "fmnist_bn_deploy.prototxt", DATA / "fmnist_bn_iter600.caffemodel")


def test_recorded_fashion_predictions():
    with np.load(DATA / "fmnist_bn.caffe.npz") as recorded:
        y = fashion_net().predict(recorded["test_x_u8"] / np.float32(255))
        assert_allclose(y, recorded["prob"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs the package dataset-fashion-mnist")
def test_caffes_accuracy_on_the_fashion_test_set():
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8))
    )
    y = fashion_net().predict(images.reshape(-1, 1, 28, 28) / np.float32(255))
    assert (y.argmax(axis=1) == labels).sum() == 8568


def test_a_training_net_takes_its_sizes_from_real_weights(rng, targets):
    files = model_files("arm_cifar10_m4")
    fields = caffe.read_prototxt(files[0])
    kept = [
        x for x in fields["layer"] if x["type"][0] not in ("Data", "Accuracy", "SoftmaxWithLoss")
    ]
    caffe.write_prototxt({"input": "data", "input_dim": [2, 3, 32, 32], "layer": kept}, targets[0])
    x = rng.normal(0, 50, (2, 3, 32, 32)).astype("f4")
    (expected,) = opencv(targets[0], files[1], {"data": x})
    assert_allclose(caffe.load(*files).predict(x), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("squeezenet_v11_deploy", "pool10"),
        ("opencv_res10_deploy", "mbox_loc"),
        slow("mobilenet_v1_deploy", "fc7"),
        slow("mobilenet_ssd_deploy", "mbox_loc"),
        slow("mobilenet_ssd_deploy", "mbox_priorbox"),
        slow("ssd300_vgg_deploy", "mbox_conf"),
        slow("ssd300_vgg_deploy", "mbox_priorbox"),
        slow("resnet50_deploy", "fc1000"),
        slow("bvlc_alexnet_deploy", "fc8"),
        slow("v1_caffenet_deploy", "fc8"),
        slow("vgg19_deploy", "pool5"),
    ],
)
def test_opencv_runs_the_same_prototxt_alike_on_random_weights(name, layer, rng, targets):
    path = public(f"nets/{name}.prototxt")
    net = shaken(caffe.load(path), rng)
    caffe.save(net, *targets)
    x = rng.normal(size=(1, *caffe.input_shape(path))).astype("f4")
    (expected,) = opencv(path, targets[1], {"data": x}, [layer])
    y = caffe.load(path, targets[1], outputs=layer).predict(x)
    assert_allclose(y, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "shape", "outputs"),
    [
        ("bvlc_autoencoder", (1, 28, 28), {"decode1": (784,)}),
        ("bvlc_cifar10_sigmoid_bn", (3, 32, 32), {"ip1": (10,)}),
        ("bvlc_lenet_train_test", (1, 28, 28), {"ip2": (10,)}),
        ("bvlc_siamese_train_test", (2, 28, 28), {"feat": (2,), "feat_p": (2,)}),
        ("mycaffe_lenet", (1, 28, 28), {"ip2": (10,)}),
        ("mycaffe_resnet56", (3, 32, 32), {"fc": (10,)}),
        ("nvcaffe_cifar10_nv", (3, 28, 28), {"pool9": (10, 1, 1)}),
        ("nvcaffe_resnet18_fp16", (3, 224, 224), {"fc": (1000,)}),
        ("resnet20_cifar_trainval", (3, 32, 32), {"fc": (10,)}),
        ("v1_lenet_train_test", (1, 28, 28), {"ip2": (10,)}),
        slow("mycaffe_alexnet_cifar", (3, 32, 32), {"fc8": (10,)}),
        slow(
            "bvlc_googlenet_train_val",
            (3, 224, 224),
            {f"loss{i}/classifier": (1000,) for i in "123"},
        ),
        slow(
            "mycaffe_ssd_vgg16",
            (3, 300, 300),
            {"mbox_loc": (8732 * 4,), "mbox_conf": (8732 * 21,), "mbox_priorbox": (2, 8732 * 4)},
        ),
        slow(
            "ssd300_vgg_train",
            (3, 300, 300),
            {"mbox_loc": (8732 * 4,), "mbox_conf": (8732 * 81,), "mbox_priorbox": (2, 8732 * 4)},
        ),
    ],
)
def test_training_nets_run_forward_and_backward(name, shape, outputs, rng):
    net = caffe.load(public(f"nets/{name}.prototxt"), phase="TRAIN", input_shape=shape)
    x = rng.normal(size=(2, *shape)).astype("f4")
    y = net.forward(x)
    assert {key: value.shape[1:] for key, value in by_name(net, y).items()} == outputs
    assert np.isfinite(net.backward(x, y)).all()


def test_a_detectors_training_net_is_cut_before_its_python_layers():
    path = public("nets/rfcn_resnet50_train_ohem.prototxt")
    with pytest.raises(FormatError) as caught:
        caffe.load(path, phase="TRAIN")
    assert (
        re.findall(r"(\w+) '[\w-]+': this type", str(caught.value))
        == ["Python"] * 2 + ["PSROIPooling"] * 2
    )
    trunk = caffe.load(path, phase="TRAIN", outputs="res3a", input_shape=(3, 64, 64))
    assert trunk.forward(np.zeros((1, 3, 64, 64), "f4")).shape == (1, 512, 8, 8)
