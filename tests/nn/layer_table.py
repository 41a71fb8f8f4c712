"""One row or more for every module class: how to build it, and the shapes of a sample input."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import sparknorm
from sparknorm import nn

ROWS = (5, 4)
IMAGES = (3, 4, 6, 5)


class Row(NamedTuple):
    build: Callable
    shape: tuple | list = ROWS  # a list for several inputs
    differentiable: bool = True
    positive: bool = False  # whether the input must be above 0
    inputs: Callable | None = None  # makes an input that is not just floats, from a generator

    def sample(self):
        """The module, with every array moved off its initial value, and an input."""
        sparknorm.seed(0)
        rng = np.random.default_rng(1)
        module = self.build()
        for array in module.parameters().values():
            array += rng.uniform(-0.3, 0.3, array.shape)
        for layer in module.modules().values():
            if isinstance(layer, nn.BatchNorm):
                layer.running_mean = rng.normal(size=layer.num_features)
                layer.running_var = rng.uniform(0.5, 2, layer.num_features)
        if self.inputs:
            return module, self.inputs(rng)
        if isinstance(self.shape, list):
            return module, tuple(rng.normal(size=shape).astype("f4") for shape in self.shape)
        x = rng.uniform(0.5, 2, self.shape) if self.positive else rng.normal(size=self.shape)
        return module, x.astype("f4")


def residual_block():
    block = nn.Graph("x")
    block.add(nn.Convolution(4, 4, 3, padding=1, bias=False)).add(nn.BatchNorm(4), outputs="h")
    return block.add(nn.Add(), ["x", "h"]).add(nn.ReLU())


def two_in_two_out():
    graph = nn.Graph(["a", "b"], ["joined", "score"])
    graph.add(nn.Linear(4, 3), "a", "h").add(nn.Concat(), ["h", "b", "h"], "joined")
    return graph.add(nn.BatchNorm(8)).add(nn.Linear(8, 2), outputs="score")


def shared_layer():
    shared = nn.Linear(4, 4)
    return nn.Sequential(shared, nn.Tanh(), shared)


def ids_beside_floats():
    graph = nn.Graph(["ids", "numbers"])
    graph.add(nn.Embedding(9, 3, "mean"), "ids", "embedded")
    graph.add(nn.Concat(), ["embedded", "numbers"]).add(nn.LayerNorm(7)).add(nn.GELU())
    return graph.add(nn.Linear(7, 2))


def ids(rng, shape=(5, 3)):
    return rng.integers(0, 9, shape)


def encoder(**options):
    blocks = [nn.EncoderBlock(4, 2, 5, dropout=0.2) for _ in range(2)]
    return nn.TransformerEncoder(nn.Embedding(9, 4), nn.Embedding(12, 4), blocks, **options)


TABLE = {
    "mul": Row(lambda: nn.MulConstant(-2.5)),
    "mul_inplace": Row(lambda: nn.MulConstant(1.5, inplace=True), IMAGES),
    "power": Row(lambda: nn.Power(2.5, 0.1, 2.0)),
    "power_linear": Row(lambda: nn.Power(1, 3.0, -1.0), IMAGES),
    "scale": Row(lambda: nn.Scale(4), IMAGES),
    "scale_last": Row(lambda: nn.Scale(5, bias=False, axis=-1), IMAGES),
    "bn_2d": Row(lambda: nn.BatchNorm(4, name="bn")),
    "bn_3d_relu": Row(lambda: nn.BatchNorm(4, fuse_relu=True), (3, 4, 7)),
    "bn_4d_plain": Row(lambda: nn.BatchNorm(4, affine=False, eps=0.01), IMAGES),
    "bn_5d_last": Row(lambda: nn.BatchNorm(3, channel_axis=-1, fuse_relu=True), (3, 2, 2, 2, 3)),
    "bn_stored": Row(lambda: nn.BatchNorm(4, use_global_stats=True, fuse_relu=True), IMAGES),
    "bn_batch": Row(lambda: nn.BatchNorm(4, use_global_stats=False, weight_init=nn.init.Uniform())),
    "bn_caffe": Row(lambda: nn.BatchNorm(4, momentum=0.001, bias_corrected=True)),
    "normalize": Row(nn.Normalize),
    "normalize_l1": Row(lambda: nn.Normalize(1, eps=0.1, scale=3.0), IMAGES),
    "normalize_half": Row(lambda: nn.Normalize(0.5)),
    "normalize_across": Row(
        lambda: nn.Normalize(3, across_spatial=True, scale=[1, 2, 3, 4]), IMAGES
    ),
    "normalize_ssd": Row(lambda: nn.Normalize(scale=[1, 2, 3, 4]), IMAGES),
    "normalize_max": Row(lambda: nn.Normalize(math.inf, eps=0.1), IMAGES),
    "clamped_normalize": Row(lambda: nn.ClampedNormalize(eps=0.1), IMAGES),
    "layer_norm": Row(lambda: nn.LayerNorm(5), IMAGES),
    "layer_norm_plain": Row(lambda: nn.LayerNorm(4, eps=0.1, affine=False)),
    "rms_norm": Row(lambda: nn.RMSNorm(4)),
    "group_norm": Row(lambda: nn.GroupNorm(2, 4), IMAGES),
    "gelu": Row(nn.GELU),
    "gelu_tanh": Row(lambda: nn.GELU("tanh"), IMAGES),
    "column_scaler": Row(lambda: nn.ColumnScaler(np.arange(1.0, 13).reshape(1, 3, 4))),
    "embedding": Row(lambda: nn.Embedding(9, 4), inputs=ids),
    "embedding_one_id": Row(lambda: nn.Embedding(9, 4), inputs=lambda rng: ids(rng, 5)),
    "embedding_sum": Row(lambda: nn.Embedding(9, 4, "sum"), inputs=ids),
    "attention": Row(lambda: nn.Attention(6, 2), (3, 5, 6)),
    "encoder_block": Row(lambda: nn.EncoderBlock(4, 2, 7, "gelu_tanh", 0.2, 1e-5), (3, 2, 4)),
    "encoder": Row(
        lambda: encoder(
            types=nn.Embedding(2, 4),
            takes_types=True,
            pooling=["max", "weightedmean", "cls"],
            padding_id=1,
            relative_bias=np.zeros((32, 2), "f4"),
            dropout=0.1,
        ),
        inputs=lambda rng: (ids(rng), ids(rng) % 2),
    ),
    "ids_beside_floats": Row(
        ids_beside_floats, inputs=lambda rng: (ids(rng), rng.normal(size=ROWS).astype("f4"))
    ),
    "linear": Row(lambda: nn.Linear(4, 3)),
    "linear_3d": Row(lambda: nn.Linear(4, 3, bias=False), (3, 2, 4)),
    "ensemble_linear": Row(lambda: nn.EnsembleLinear(4, (2, 2), 3)),
    "ensemble_linear_shared": Row(lambda: nn.EnsembleLinear(9, (0, 2, 2, 3), 3, False), (5, 9)),
    "ensemble_mean": Row(lambda: nn.EnsembleMean(2)),
    "relu": Row(nn.ReLU, IMAGES),
    "leaky_relu": Row(lambda: nn.LeakyReLU(0.2)),
    "prelu": Row(lambda: nn.PReLU(4), IMAGES),
    "prelu_shared": Row(nn.PReLU),
    "clip": Row(lambda: nn.Clip(-0.5, 1)),
    "exp": Row(nn.Exp),
    "sigmoid": Row(nn.Sigmoid),
    "hard_sigmoid": Row(lambda: nn.HardSigmoid(0.5)),
    "hard_swish": Row(nn.HardSwish),
    "tanh": Row(nn.Tanh),
    "softmax": Row(nn.Softmax, IMAGES),
    "log_softmax": Row(lambda: nn.LogSoftmax(-1)),
    "dropout": Row(lambda: nn.Dropout(0.3), IMAGES),
    "identity": Row(nn.Identity),
    "flatten": Row(nn.Flatten, IMAGES),
    "reshape": Row(lambda: nn.Reshape((0, -1, 3)), IMAGES),
    "permute": Row(lambda: nn.Permute((0, 2, 3)), IMAGES),
    "add": Row(lambda: nn.Add([1, -2]), [IMAGES, (3, 4, 1, 1)]),
    "multiply": Row(nn.Multiply, [IMAGES, (3, 4, 1, 1), IMAGES]),
    "maximum": Row(nn.Maximum, [ROWS, ROWS]),
    "concat": Row(nn.Concat, [ROWS, (5, 2)]),
    "convolution": Row(lambda: nn.Convolution(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), 2), IMAGES),
    "convolution_same": Row(lambda: nn.Convolution(4, 3, 2, padding="same", bias=False), IMAGES),
    "convolution_3x3": Row(lambda: nn.Convolution(32, 32, 3, padding=1), (3, 32, 9, 8)),
    "convolution_1x1": Row(lambda: nn.Convolution(4, 3, 1), IMAGES),
    "depthwise": Row(lambda: nn.Convolution(4, 4, 3, 2, (1, 0, 2, 1), groups=4), IMAGES),
    "deconvolution": Row(lambda: nn.Deconvolution(4, 6, 3, 2, 1, groups=2), IMAGES),
    "max_pool": Row(lambda: nn.MaxPool(3, 2, 1, rounding="ceil"), IMAGES),
    "avg_pool": Row(lambda: nn.AvgPool((3, 2), 2, 1, count_include_pad=False), IMAGES),
    "global_avg_pool": Row(nn.GlobalAvgPool, IMAGES),
    "global_max_pool": Row(lambda: nn.GlobalMaxPool(keepdims=False), IMAGES),
    "log": Row(nn.Log, positive=True),
    "lrn": Row(lambda: nn.LRN(3, 0.8, k=2), IMAGES),
    "lrn_within": Row(lambda: nn.LRN(3, 0.8, within_channel=True), IMAGES),
    "slice": Row(lambda: nn.Slice([1, 3], axis=-1), IMAGES),
    "slice_equal": Row(lambda: nn.Slice(2)),
    "crop": Row(lambda: nn.Crop(2, [1, 2]), [IMAGES, (3, 1, 4, 3)]),
    "prior_box": Row(lambda: nn.PriorBox([4, 6], [8, 9], [2], clip=True), [IMAGES, (3, 1, 24, 30)]),
    "detection_output": Row(
        lambda: nn.DetectionOutput(3, 8), [(3, 24), (3, 18), (3, 2, 24)], differentiable=False
    ),
    "pipeline": Row(
        lambda: nn.Sequential(nn.MulConstant(3, True), nn.BatchNorm(4), nn.Normalize())
    ),
    "mlp": Row(lambda: nn.Sequential(nn.Linear(4, 6), nn.BatchNorm(6), nn.ReLU(), nn.Linear(6, 2))),
    "empty": Row(nn.Sequential),
    "shared_layer": Row(shared_layer),
    "residual": Row(residual_block, IMAGES),
    "two_in_two_out": Row(two_in_two_out, [ROWS, (5, 2)]),
}
