"""Two workers training, beside TorchDistributor with DDP over gloo."""

import gzip
import logging
import time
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
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def mlp(spark, scratch):
    def columns(rng, rows):
        x = rng.standard_normal((rows, 64), np.float32)
        return {"x": x, "label": x[:, :10].argmax(axis=1)}

    net = data.mlp(64)
    path = data.write(scratch / "mlp", 100_000, columns)
    steady, whole = _race(spark, path, net, (64,), batch=512, epochs=5)
    steady["matrix products"] = [_matrix_products(net, 256) * 100_000 / 512 for _ in range(ROUNDS)]
    work = "MLP 64-256-256-10, 100,000 rows, batch 512"
    yield Result(
        f"{work}: a steady epoch", steady, {PEER: 3}, "matrix products", _rates(steady, 100_000)
    )
    yield Result(f"{work}: the whole fit of 5 epochs", whole, {PEER: 2})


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


def _race(spark, path, net, shape, batch, epochs):
    """Seconds of a steady epoch (the median of all but the first), and of the whole fit."""
    logging.getLogger("TorchDistributor").disabled = True
    net.save(start := f"{path}.safetensors")
    sgd = optim.SGD(0.05, momentum=0.9)
    estimator = NNClassifier(
        module=net,
        optimizer=sgd,
        featuresCol="x",
        inputShape=shape,
        batchSize=batch,
        maxEpochs=epochs,
        numWorkers=2,
    )

    def ours():
        history = estimator.fit(spark.read.parquet(path)).history
        return [record["seconds"] for record in history], history[-1]["loss"]

    def theirs():
        distributor = TorchDistributor(num_processes=2, local_mode=False, use_gpu=False)
        return distributor.run(torch_training.train, path, start, shape, batch, epochs)

    steady, whole, losses = {OURS: [], PEER: []}, {OURS: [], PEER: []}, {}
    ours()  # Fills Numba's disk cache, as any earlier job on the host would have.
    for index in range(ROUNDS):
        for name, fit in [(OURS, ours), (PEER, theirs)][:: -1 if index % 2 else 1]:
            started = time.perf_counter()
            seconds, losses[name] = fit()
            whole[name].append(time.perf_counter() - started)
            steady[name].append(float(np.median(seconds[1:])))
    # The batches differ, and the peer's batch norm is local, so only the losses can be compared.
    assert abs(losses[OURS] / losses[PEER] - 1) < 0.3, losses
    return steady, whole


def _matrix_products(net, rows):
    """Seconds for one worker's products in a step: forward, and both gradients."""
    weights = [layer.weight for layer in net if isinstance(layer, nn.Linear)]
    inputs = [np.ones((rows, weight.shape[1]), np.float32) for weight in weights]
    with sparknorm.threads(1):
        started = time.perf_counter()
        for _ in range(200):
            for x, weight in zip(inputs, weights, strict=True):
                y = x @ weight.T
                y.T @ x
                if weight is not weights[0]:
                    y @ weight
        return (time.perf_counter() - started) / 200
