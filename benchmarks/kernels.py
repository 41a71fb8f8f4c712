"""The layers alone, on arrays."""

import ctypes

import numpy as np
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import sparknorm
from benchmarks.harness import OURS, Result, interleaved
from sparknorm import nn
from sparknorm.formats.runtime import compile_with_onnxruntime

ROUNDS = 41
LAYOUTS = {
    "8192x256": (8192, 256),
    "NCHW 64x64x28x28": (64, 64, 28, 28),
    "NHWC 64x28x28x64": (64, 28, 28, 64),
}


def keep_freed_memory():
    """By default glibc may return torch's large tensors to the system, or not, by chance.

    Faulting them in again triples its time, which a tuned allocator would spare it.
    """
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def batch_norm():
    keep_freed_memory()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        with sparknorm.threads(threads):
            for layout, shape in LAYOUTS.items():
                yield _batch_norm(layout, shape, threads)


def _batch_norm(layout, shape, threads):
    x, g = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    last = layout.startswith("NHWC")
    channels = shape[-1 if last else 1]
    layer = nn.BatchNorm(channels, fuse_relu=True, channel_axis=-1 if last else 1)
    peer = (torch.nn.BatchNorm1d if len(shape) == 2 else torch.nn.BatchNorm2d)(channels)
    # For NHWC, torch gets the same memory as its own channels_last format.
    tx, tg = (
        torch.from_numpy(a).permute(0, 3, 1, 2) if last else torch.from_numpy(a) for a in (x, g)
    )
    tx.requires_grad_()

    def ours():
        return layer.forward(x), layer.backward(x, g)

    def theirs():
        y = peer(tx).relu_()
        return y, torch.autograd.grad(y, (tx, peer.weight, peer.bias), tg)[0]

    (y, dx), (ty, tdx) = (
        ours(),
        (t.detach().permute(0, 2, 3, 1) if last else t.detach() for t in theirs()),
    )
    assert_allclose(y, ty, atol=1e-4)
    # An output within rounding of 0 may fall on either side of the ReLU.
    assert (np.abs(dx - tdx.numpy()) > 1e-3).mean() < 1e-5

    def copies():
        return x.copy(), g.copy()

    contestants = {OURS: ours, "torch": theirs, "two copies": copies}
    seconds = interleaved(contestants, ROUNDS, 3, pause=0.02 * (threads > 1))
    work = (
        f"BatchNorm + ReLU, forward and backward, {layout}, {threads} thread{'s' * (threads > 1)}"
    )
    # With the channels last, both run at the speed of memory.
    return Result(work, seconds, {"torch": 2} if layout.startswith("NCHW") else {}, "two copies")


def scaler(features):
    """MulConstant, BatchNorm and Normalize, with statistics that are not trivial."""
    rng, layer = np.random.default_rng(1), nn.BatchNorm(features)
    layer.running_mean, layer.running_var = rng.normal(size=features), rng.uniform(1, 2, features)
    return nn.Sequential(nn.MulConstant(0.5), layer, nn.Normalize())


def inference():
    keep_freed_memory()
    torch.set_num_threads(1)
    x, net = np.random.default_rng(0).standard_normal((8192, 256), np.float32), scaler(256)
    tx = torch.from_numpy(x)
    arrays = net[1].running_mean, net[1].running_var, net[1].weight, net[1].bias
    state = [torch.tensor(array, dtype=torch.float32) for array in arrays]

    def theirs():
        with torch.inference_mode():
            return functional.normalize(functional.batch_norm(tx * 0.5, *state))

    with sparknorm.threads(1):
        session = compile_with_onnxruntime(net, nn.TensorType("float", (256,)))
        contestants = {
            OURS: lambda: net.predict(x),
            "torch": theirs,
            "onnxruntime": lambda: session(x),
        }
        for run in contestants.values():
            assert_allclose(run(), theirs(), atol=1e-6)
        seconds = interleaved(contestants | {"copy": x.copy}, ROUNDS, 3)
    targets = {"torch": 3, "onnxruntime": 1, "copy": 1 / 1.3}
    yield Result(
        "MulConstant + BatchNorm + Normalize inference, 8192x256, 1 thread",
        seconds,
        targets,
        "copy",
    )
