"""One worker's step beside its products, and two workers beside TorchDistributor."""

import gzip
import logging
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from pyspark.ml.torch.distributor import TorchDistributor

import sparknorm
from benchmarks import data, torch_training
from benchmarks.harness import OURS, Result
from sparknorm import nn, optim
from sparknorm.ml import NNClassifier

ROUNDS = 3
PEER = "TorchDistributor"
PRODUCTS = "its matrix products alone, in OpenBLAS"
SOCKETS = "sparknorm over sockets"
MLP = "MLP 64-256-256-10"
SGD = optim.SGD(0.05, momentum=0.9)
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def mlp_step():
    """Steps on batches of 256 rows, timed by the fit itself so that gathering the rows counts."""
    rows, net = 256, data.mlp(64)
    x, labels = _mlp_columns(np.random.default_rng(0), 50 * rows).values()
    products = _matrix_products(net, rows)
    seconds = {OURS: [], PRODUCTS: []}

    def after_epoch(record):
        if record["step"] == 50 * record["epoch"] > 50:
            seconds[OURS].append(record["seconds"] / 50)
            seconds[PRODUCTS].append(timeit.timeit(products, number=50) / 50)

    with sparknorm.threads(1):
        options = {"optimizer": SGD, "criterion": nn.CrossEntropy(), "on_progress": after_epoch}
        history = optim.fit(net, x, labels, batch_size=rows, max_epochs=22, **options).history
    assert history[-1]["loss"] < history[0]["loss"] / 2, history
    yield Result(f"{MLP}: one worker's step on {rows} rows", seconds, {PRODUCTS: 1 / 1.25})


def mlp(spark, scratch):
    path = data.write(scratch / "mlp", 100_000, _mlp_columns)
    steady, whole = _race(spark, path, data.mlp(64), (64,), batch=512, epochs=5, sockets_too=True)
    work, apart = f"{MLP}, 100,000 rows, batch 512", {OURS: steady.pop(SOCKETS), PEER: steady[PEER]}
    del whole[SOCKETS]
    yield Result(f"{work}: a steady epoch", steady, {PEER: 2.5}, None, _rates(steady, 100_000))
    yield Result(
        f"{work}: a steady epoch without shared memory",
        apart,
        {PEER: 1.5},
        None,
        _rates(apart, 100_000),
    )
    yield Result(f"{work}: the whole fit of 5 epochs", whole, {PEER: 2})


def _mlp_columns(rng, rows):
    x = rng.standard_normal((rows, 64), np.float32)
    return {"x": x, "label": x[:, :10].argmax(axis=1)}


def convolutional(spark, scratch):
    if not FASHION_MNIST.exists():
        print("Skipping convolutional training: it needs Debian's dataset-fashion-mnist")
        return
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in (("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8))
    )

    def columns(rng, rows):
        chosen = rng.choice(len(labels), rows, replace=False)
        return {
            "x": images.reshape(-1, 784)[chosen] / np.float32(255),
            "label": labels[chosen].astype(int),
        }

    net = nn.Sequential()
    for channels in (1, 32), (32, 64):
        net.add(nn.Convolution(*channels, 3, padding=1, bias=False)).add(nn.BatchNorm(channels[1]))
        net.add(nn.ReLU()).add(nn.MaxPool(2))
    net.add(nn.Flatten()).add(nn.Linear(3136, 128)).add(nn.BatchNorm(128)).add(nn.ReLU()).add(
        nn.Linear(128, 10)
    )
    path = data.write(scratch / "fashion", 16_000, columns)
    steady, _ = _race(spark, path, net, (1, 28, 28), batch=128, epochs=2)
    work = "Convolutional net, 16,000 rows of Fashion-MNIST, batch 128: a steady epoch"
    yield Result(work, steady, {PEER: 1}, None, _rates(steady, 16_000))


def _rates(seconds, rows):
    return [f"{name} {rows / np.median(seconds[name]):,.0f} rows/s" for name in (OURS, PEER)]


def _race(spark, path, net, shape, batch, epochs, sockets_too=False):
    """Seconds of a steady epoch (the median of all but the first), and of the whole fit."""
    logging.getLogger("TorchDistributor").disabled = True
    net.save(start := f"{path}.safetensors")
    estimator = NNClassifier(
        module=net,
        optimizer=SGD,
        featuresCol="x",
        inputShape=shape,
        batchSize=batch,
        maxEpochs=epochs,
        numWorkers=2,
    )

    fingerprints = set()

    def ours(shared_memory="true"):
        spark.conf.set("spark.sparknorm.sharedMemory", shared_memory)
        model = estimator.fit(spark.read.parquet(path))
        spark.conf.unset("spark.sparknorm.sharedMemory")
        fingerprints.add(model.module.fingerprint())
        return [record["seconds"] for record in model.history], model.history[-1]["loss"]

    def theirs():
        distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
        return distributor.run(torch_training.train, path, start, shape, batch, epochs)

    fits = {OURS: ours, PEER: theirs} | ({SOCKETS: partial(ours, "false")} if sockets_too else {})
    steady, whole, losses = {name: [] for name in fits}, {name: [] for name in fits}, {}
    ours()  # Fills Numba's disk cache, as any earlier job on the host would have.
    for index in range(ROUNDS):
        for name, fit in list(fits.items())[:: -1 if index % 2 else 1]:
            started = time.perf_counter()
            seconds, losses[name] = fit()
            whole[name].append(time.perf_counter() - started)
            steady[name].append(float(np.median(seconds[1:])))
    # The batches differ, and the peer's batch norm is local, so only the losses can be compared.
    assert abs(losses[OURS] / losses[PEER] - 1) < 0.3, losses
    assert len(fingerprints) == 1, fingerprints
    return steady, whole


def _matrix_products(net, rows):
    """The function that does one worker's products of a step: forward, and both gradients."""
    weights = [layer.weight for layer in net if isinstance(layer, nn.Linear)]
    buffers = [
        (np.ones((rows, w.shape[1]), np.float32), np.empty((rows, len(w)), np.float32))
        for w in weights
    ]
    gradients = [(np.empty_like(w), np.empty((rows, w.shape[1]), np.float32)) for w in weights]

    def products():
        for weight, (x, y), (by_weight, dx) in zip(weights, buffers, gradients, strict=True):
            np.matmul(x, weight.T, out=y)
            np.matmul(y.T, x, out=by_weight)
            if weight is not weights[0]:
                np.matmul(y, weight, out=dx)

    return products
