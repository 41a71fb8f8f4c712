import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from sparknorm import nn, optim
from sparknorm.collective import run_on_threads
from sparknorm.errors import FormatError
from sparknorm.formats import caffe
from sparknorm.formats.caffe import caffemodel
from tests.formats.caffe.support import DATA, public


@pytest.mark.parametrize("shards", [1, 2])
def test_ten_steps_reproduce_caffe(shards, targets):
    solver = caffe.load_solver(DATA / "fmnist_bn_solver.prototxt")
    assert (solver.batch_size, solver.max_steps, solver.seed) == (64, 600, 1)
    net = caffe.load(solver.net, DATA / "fmnist_bn_iter0.caffemodel", phase="TRAIN")
    criterion = caffe.load_criterion(solver.net)
    with np.load(DATA / "fmnist_bn.caffe.npz") as recorded:
        x, labels, expected = recorded["train_x_u8"] / 255, recorded["train_y"], recorded["losses"]

    def train(collective):
        trainer = optim.Trainer(net, solver.optimizer, criterion, collective)
        batches = np.arange(640).reshape(10, 64)
        rows = [np.split(batch, [23][: shards - 1])[collective.rank] for batch in batches]
        return [trainer.step(x[mine], labels[mine]) for mine in rows], trainer.module

    caffes = caffemodel.read(DATA / "fmnist_bn_iter10.caffemodel").layers
    for losses, trained in run_on_threads(shards, train):
        assert_allclose(losses, expected[:10], atol=1e-4, rtol=0)
        caffe.save(trained, *targets)
        ours = caffemodel.read(targets[1]).layers
        assert ours.keys() == caffes.keys()
        for name, blobs in caffes.items():
            for got, wanted in zip(ours[name], blobs, strict=True):
                assert_allclose(got, wanted, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [
        ('"step" stepsize: 3 gamma: 0.5', lambda i: 0.5 ** (i // 3)),
        (
            '"multistep" stepvalue: 2 stepvalue: 7 gamma: 0.1',
            lambda i: 0.1 ** ((i >= 2) + (i >= 7)),
        ),
        ('"exp" gamma: 0.9', lambda i: 0.9**i),
        ('"inv" gamma: 0.1 power: 0.75', lambda i: (1 + 0.1 * i) ** -0.75),
        ("poly power: 2 max_iter: 10", lambda i: (1 - i / 10) ** 2),
    ],
)
def test_schedules_follow_caffes_formulas(policy, factor, write):
    schedule = caffe.load_solver(write(f"base_lr: 1 lr_policy: {policy}")).optimizer.schedule
    assert_allclose([schedule.factor(i) for i in range(10)], [factor(i) for i in range(10)])


def test_the_public_solvers():
    def caffe_sgd(lr, decay, schedule, nesterov=False):
        return optim.SGD(lr, 0.9, nesterov, "caffe", weight_decay=decay, schedule=schedule)

    expected = {
        "lenet_adam": optim.Adam(0.001, rule="caffe"),
        "lenet": caffe_sgd(0.01, 5e-4, optim.Inverse(1e-4, 0.75)),
        "mycaffe_resnet56": caffe_sgd(0.02, 5e-4, optim.Polynomial(0.5, length=1e5), True),
        "nvcaffe_resnet18_fp16": caffe_sgd(0.1, 1e-4, optim.Polynomial(2, length=6e5)),
        "resnet20": caffe_sgd(0.1, 1e-4, optim.MultiStep((32000, 48000)), True),
        "rfcn_ohem": caffe_sgd(0.001, 5e-4, optim.Step(80000)),
    }
    for name, optimizer in expected.items():
        assert caffe.load_solver(public(f"solvers/{name}_solver.prototxt")).optimizer == optimizer


def test_the_net_is_found_only_within_the_solvers_folder(write):
    text = """layer { type: "Data" top: "x" include { phase: TEST } data_param { batch_size: 9 } }
        layer { type: "Data" top: "x" include { phase: TRAIN } data_param { batch_size: 4 } }"""
    inside, outside = write(text, "job/net.prototxt"), write(text, "outside.prototxt")
    (inside.parent / "link.prototxt").symlink_to(outside)

    def solver(net):
        settings = f"base_lr: 1 iter_size: 3 clip_gradients: 6 train_net: {net}"
        return caffe.load_solver(write(settings, "job/solver.prototxt"))

    for net in ('"examples/job/net.prototxt"', r"C:\job\net.prototxt", f'"{inside}"'):
        assert (solver(net).net, solver(net).batch_size) == (inside.resolve(), 12)
    for net in ('"../outside.prototxt"', f'"{outside}"', "link.prototxt", "x" * 999, r'"\0"'):
        assert (solver(net).net, solver(net).batch_size) == (None, None)
    assert solver("net.prototxt").optimizer.clip_norm == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("momentum: 0.9", "lacks base_lr"),
        ("layer { }", "this is a net"),
        ('base_lr: 1 type: "AdaGrad"', "1:12: ADAGRAD is not supported"),
        ('base_lr: 1 lr_policy: "sigmoid"', "1:12: lr_policy 'sigmoid' is not supported"),
        ('base_lr: 1 regularization_type: "L1"', "only L2"),
        ("base_lr: 1 momentum: 1", "momentum must be below 1"),
        ("base_lr: 1 weight_dacay: 1", "did you mean 'weight_decay'"),
    ],
)
def test_bad_solvers(text, message, write):
    with pytest.raises(FormatError, match=re.escape(message)):
        caffe.load_solver(write(text))


def loss_net(*losses):
    layers = ['"ReLU" bottom: "x" top: "a"', '"TanH" bottom: "x" top: "b"', *losses]
    return 'input: ["x", "label", "other"]\n' + "\n".join(f"layer {{ type: {x} }}" for x in layers)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ('"EuclideanLoss"', lambda y, t: ((y - t) ** 2).sum() / 2 / len(y)),
        (
            '"SigmoidCrossEntropyLoss" loss_weight: 3',
            lambda y, t: (
                3 * functional.binary_cross_entropy_with_logits(y, t, reduction="sum") / len(y)
            ),
        ),
        (
            '"SigmoidCrossEntropyLoss" loss_param { normalize: true }',
            functional.binary_cross_entropy_with_logits,
        ),
        (
            '"SmoothL1Loss" smooth_l1_loss_param { sigma: 2 }',
            lambda y, t: functional.smooth_l1_loss(y, t, beta=0.25, reduction="sum") / len(y),
        ),
    ],
)
def test_losses_have_caffes_scale(loss, reference, write, rng):
    criterion = caffe.load_criterion(write(loss_net(f'{loss} bottom: "a" bottom: "label"')))
    y, target = rng.normal(size=(4, 3)), rng.random((4, 3))
    tensor = torch.tensor(y, requires_grad=True)
    expected = reference(tensor, torch.tensor(target))
    expected.backward()
    assert criterion.forward(y, target) == pytest.approx(expected.item())
    assert_allclose(criterion.backward(y, target), tensor.grad)


def test_several_losses_match_the_graphs_outputs(write):
    path = write(
        loss_net(
            '"SoftmaxWithLoss" bottom: "a" bottom: "label" loss_weight: 0.3',
            '"SoftmaxWithLoss" bottom: "b" bottom: "label"',
            '"HingeLoss" bottom: "b" bottom: "label" loss_weight: 0',
        )
    )
    both = dict.fromkeys("ab", nn.CrossEntropy())
    assert caffe.load_criterion(path) == nn.MultiCriterion(both, {"a": 0.3, "b": 1})
    assert caffe.load(path, phase="TRAIN").output_names == ("a", "b")


def test_one_error_lists_all_unsupported_losses(write):
    text = loss_net(
        '"HingeLoss" bottom: "a" bottom: "label"',
        '"SoftmaxWithLoss" bottom: "a" bottom: "label" loss_param { ignore_label: 255 }',
        '"EuclideanLoss" bottom: "b" bottom: "other"',
    )
    with pytest.raises(FormatError, match=r"(?s)supported losses.*ignore_label.*its target is not"):
        caffe.load_criterion(write(text))
    with pytest.raises(FormatError, match="no loss layer"):
        caffe.load_criterion(write(loss_net()))
