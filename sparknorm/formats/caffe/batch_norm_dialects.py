"""What the blobs of a BatchNorm layer mean in each fork of Caffe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.formats.caffe.batch_norm_parameter import BatchNormParameter, complement
from sparknorm.formats.caffe.layer_reader import LayerReader

_NVCAFFE_MIN_EPS = 1e-5


class _Dialect(NamedTuple):
    name: str
    sizes: str  # of each blob: C for one value per channel, 1 for a single value
    mean: int = 0  # its index; the variance follows
    scale: int | None = None  # its index; the bias follows


_BVLC = _Dialect("BVLC", "CC1")
_DIALECTS = (
    _BVLC,
    _Dialect("NVCaffe", "CC1"),
    _Dialect("NVCaffe", "CC1CC", scale=3),
    _Dialect("NVCaffe 0.15", "CCCC1", mean=2, scale=0),
    _Dialect("MyCaffe", "CCC"),
    _Dialect("MyCaffe", "CCCCC", scale=3),
)


def convert(reader: LayerReader) -> nn.Module:
    block = reader.layer.message.child("batch_norm_param")
    settings = BatchNormParameter.from_message(block)
    # In the forks a filler is enough to ask for a scale and a bias.
    if "scale_filler" in block or "bias_filler" in block:
        settings = settings.copy(scale_bias=True)
    if reader.blobs is None:
        reader.reserve(4 * reader.channels())
        module = settings.to_module(reader.channels(), name=reader.name)
    else:
        module = _restored(reader, settings, reader.channels())
    # Only NVCaffe 0.15 has two param blocks here; the others list the statistics first.
    reader.with_multipliers(module, first=0 if len(reader.specs) == 2 else 3)
    return module


def _restored(reader: LayerReader, settings: BatchNormParameter, channels: int) -> nn.BatchNorm:
    dialect = _dialect(reader, channels)
    blobs = [blob.astype(np.float64).ravel() for blob in reader.take_all()]
    reference_engine = dialect.name == "MyCaffe" and not settings.uses_cudnn
    holds_sums = dialect is _BVLC or reference_engine
    scale = None if reference_engine else dialect.scale
    if scale is None and settings.scale_bias and settings.uses_cudnn:
        raise reader.mismatch("has scale_bias, which needs 5 blobs, but it has 3")
    if scale is not None and not settings.scale_bias and dialect.name != "NVCaffe 0.15":
        raise reader.mismatch("has no scale_bias, so it needs 3 blobs, but it has 5")
    module = nn.BatchNorm(
        channels,
        max(settings.eps, _NVCAFFE_MIN_EPS) if dialect.name == "NVCaffe" else settings.eps,
        complement(settings.moving_average_fraction),
        scale is not None,
        settings.use_global_stats,
        bias_corrected=holds_sums,
        name=reader.name,
    )
    factor = 1.0
    if holds_sums:
        module.average_weight = blobs[2][:1]
        factor = 1 / blobs[2][0] if blobs[2][0] else 0.0
    module.running_mean = blobs[dialect.mean] * factor
    module.running_var = blobs[dialect.mean + 1] * factor
    if scale is not None:
        module.weight, module.bias = blobs[scale : scale + 2]
    return module


def _dialect(reader: LayerReader, channels: int) -> _Dialect:
    blobs, weights = reader.blobs or [], reader.weights
    fitting = _fitting(blobs, channels)
    if not fitting or weights is None:
        raise reader.mismatch(
            f"needs 3 or 5 blobs of shape ({channels},), the third or fifth perhaps of shape (1,), "
            f"but they have the shapes {[blob.shape for blob in blobs]}"
        )
    for dialect in fitting:
        if dialect.name == (weights.fork or "BVLC") or len(fitting) == 1:
            return dialect
    if _BVLC in fitting:
        return _BVLC
    # With one channel all the orders look alike, but a wider layer shows the file's.
    for others in weights.layers.values():
        if len(others) == 5 and len(wider := _fitting(others, others[0].size)) == 1:
            return wider[0]
    raise reader.mismatch("has five blobs of one value each, whose order differs between forks")


def _fitting(blobs: Sequence[Array], channels: int) -> list[_Dialect]:
    sizes = [blob.size for blob in blobs]
    return [d for d in _DIALECTS if sizes == [channels if s == "C" else 1 for s in d.sizes]]


def bvlc_blobs(module: nn.BatchNorm) -> list[Array]:
    """The sums of the means and of the variances, and their total weight."""
    mean, variance = module.running_mean, module.running_var
    if module.average_weight is None:
        # At this weight Caffe's update leaves it unchanged, and so equals a plain average.
        weight = 1 / module.momentum if module.momentum > 1e-9 else 1.0
    else:
        weight = module.average_weight[0] or float(mean.any() or variance.any())
    return [mean * weight, variance * weight, np.array([weight])]
