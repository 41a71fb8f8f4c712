"""Records the models in this folder, and `recorded.npz` with an input and output of each.

Run it with Python 3.9, Java 8 and `bigdl-dllib-spark3==2.4.0 "numpy<1.24" "setuptools<70"`.
"""

from pathlib import Path

import numpy as np
from bigdl.dllib.nn import layer as b
from bigdl.dllib.nncontext import init_nncontext, init_spark_conf

FOLDER = Path(__file__).resolve().parent
ROWS, IMAGES = (3, 4), (2, 4, 7, 6)


def within(container, *layers):
    for layer in layers:
        container.add(layer)
    return container


def chain(*layers):
    return within(b.Sequential(), *layers)


def residual_graph():
    x = b.Input()
    h = b.SpatialConvolution(4, 4, 3, 3, 1, 1, 1, 1).set_name("conv")(x)
    h = b.SpatialBatchNormalization(4).set_name("bn")(h)
    return b.Model(
        [x], [chain(b.ReLU(), b.View([168], 3), b.Linear(168, 2))(b.CAddTable()([h, x]))]
    )


def two_in_two_out():
    first, second = b.Linear(4, 3)(), b.Input()
    joined = b.JoinTable(2, -1)([second, first])
    score = b.CSubTable()([b.Linear(7, 3)(joined), first])
    return b.Model([first, second], [score, joined])


def tables():
    def branches(join):
        return chain(within(b.ConcatTable(), b.Linear(4, 4), b.Identity(), b.Tanh()), join)

    joins = (b.CAddTable(), b.CMulTable(), b.CMaxTable(), b.CAveTable(), b.SelectTable(-1))
    return chain(
        *map(branches, joins),
        within(b.ConcatTable(), b.Identity(), b.Sigmoid()),
        within(b.ParallelTable(), b.Linear(4, 2), b.Linear(4, 3)),
        b.JoinTable(1, 1),
    )


def max_pool(*sizes, **options):
    return b.SpatialMaxPooling(*sizes, **options)


def avg_pool(*sizes, **options):
    return b.SpatialAveragePooling(*sizes, **options)


def models():
    yield "residual_graph", residual_graph(), IMAGES
    yield "two_in_two_out", two_in_two_out(), [ROWS, ROWS]
    yield "tables", tables(), ROWS
    yield "inception", within(b.Concat(2), b.SpatialConvolution(4, 2, 1, 1), b.ReLU6()), IMAGES
    yield "grouped", b.SpatialConvolution(4, 6, 3, 2, 2, 1, 1, 0, n_group=2), IMAGES
    yield "same", b.SpatialConvolution(4, 2, 2, 4, 1, 2, -1, -1, with_bias=False), IMAGES
    yield "share", b.SpatialShareConvolution(4, 2, 3, 2), IMAGES
    yield "dilated", b.SpatialDilatedConvolution(4, 2, 2, 3, 1, 2, 0, 1, 2, 1), IMAGES
    yield "full", b.SpatialFullConvolution(4, 6, 3, 2, 2, 1, 1, 0, 1, 0, n_group=2), IMAGES
    yield "max_floor", max_pool(3, 2, 2, 2, 1, 0), IMAGES
    yield "max_ceil", max_pool(3, 2, 2, 2, 1, 1, to_ceil=True), IMAGES
    yield "max_same", max_pool(3, 2, 2, 2, -1, -1), IMAGES
    yield "avg_ceil", avg_pool(3, 2, 2, 2, 1, 0, ceil_mode=True), IMAGES
    yield "avg_exclude", avg_pool(3, 3, 2, 2, 1, 1, count_include_pad=False), IMAGES
    yield "avg_same", avg_pool(3, 2, 2, 2, -1, -1), IMAGES
    yield "avg_global", avg_pool(1, 1, global_pooling=True), IMAGES
    yield "sum_pool", avg_pool(2, 3, 2, 1, divide=False), IMAGES
    channels_last = chain(
        b.SpatialConvolution(6, 3, 3, 2, 1, 1, 1, 0, data_format="NHWC"),
        b.SpatialBatchNormalization(3, data_format="NHWC"),
        max_pool(2, 1, 1, 1, format="NHWC"),
        avg_pool(2, 2, 2, 1, format="NHWC"),
        b.SpatialCrossMapLRN(3, 0.5, 0.75, 2.0, data_format="NHWC"),
    )
    yield "channels_last", channels_last, IMAGES
    lrn = chain(b.SpatialCrossMapLRN(3, 0.5, 0.6, 2.0), b.SpatialWithinChannelLRN(3, 0.7, 0.6))
    yield "lrn", lrn, IMAGES
    scales = (b.CMul([1, 4, 1, 1]), b.CAdd([4, 1, 1]), b.Scale([1, 4, 1, 1]), b.PReLU(4), b.PReLU())
    yield "scales", chain(*scales, b.NormalizeScale(2.0, 20.0, [1, 4, 1, 1])), IMAGES
    row_scales = (b.CMul([4]), b.CAdd([1, 4]), b.Add(4), b.BatchNormalization(4, affine=False))
    yield "row_scales", chain(*row_scales, b.Linear(4, 3, with_bias=False), b.LogSoftMax()), ROWS
    activations = (
        *(b.LeakyReLU(0.2), b.HardTanh(-0.3, 1.5), b.Negative(), b.HardSigmoid(), b.Square()),
        *(b.AddConstant(0.5), b.Sqrt(), b.Power(3.0, 2.0, -1.0), b.Clamp(0, 1), b.Dropout(0.3)),
        b.Threshold(0.0, 0.0),
    )
    yield "activations", chain(*activations), IMAGES
    yield "softmax", b.SoftMax(), IMAGES
    yield "max_norm", b.Normalize(np.finfo(np.float64).max.item()), ROWS
    shapes = (b.Transpose([(2, 4), (2, 3)]), b.Contiguous(), b.Reshape([6, 28], True))
    yield "shapes", chain(*shapes, b.InferReshape([0, 3, -1]), b.InferReshape([-1], True)), IMAGES
    yield "unsupported", chain(b.ELU(), b.Linear(4, 4), b.SoftPlus(), b.Threshold(0.5, 1.0)), ROWS


init_nncontext(init_spark_conf({"spark.master": "local[1]", "spark.ui.enabled": "false"}))
rng = np.random.default_rng(0)
recorded = {}
for name, model, shape in models():
    shapes = shape if isinstance(shape, list) else [shape]
    inputs = [rng.normal(size=shape).astype("f4") for shape in shapes]
    given = inputs if len(inputs) > 1 else inputs[0]
    if model.is_with_weights():
        weights = model.get_weights()
        model.set_weights([(w + rng.uniform(-0.3, 0.3, w.shape)).astype("f4") for w in weights])
    model.forward(given)  # moves the running statistics
    model.evaluate()
    outputs = model.forward(given)
    model.saveModel(str(FOLDER / f"{name}.bigdl"), over_write=True)
    for kind, arrays in ("x", inputs), ("y", outputs if isinstance(outputs, list) else [outputs]):
        recorded.update({f"{name}.{kind}{i}": array for i, array in enumerate(arrays)})
np.savez_compressed(FOLDER / "recorded.npz", **recorded)
for checksum in FOLDER.glob(".*.crc"):
    checksum.unlink()
