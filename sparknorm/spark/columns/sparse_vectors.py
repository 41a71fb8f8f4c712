"""Keeping wide Vectors sparse on their way into a net that begins with a Linear layer."""

from dataclasses import replace

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.type_inference import sized
from sparknorm.nn.layers.sparse_linear import WIDEST_DENSE, first_linear, taking_entries
from sparknorm.spark.columns.sources import Source


def kept_sparse(net: Module, source: Source) -> tuple[Module, Source]:
    """A stand-in for `net` and the source of its entries, or else both as they are."""
    layer = first_linear(net) if source.is_vector else None
    width = layer.in_features if layer is not None else None
    if not width or width <= WIDEST_DENSE or source.spec.shape not in (None, (width,)):
        return net, source
    # A place travels as a float, which must hold it exactly.
    if width > 2 ** (np.finfo(source.spec.dtype or np.float64).nmant + 1):
        return net, source
    return taking_entries(net), replace(source, spec=replace(source.spec, sparse_size=width))


def sized_if_wide(net: Module, df: DataFrame, source: Source, seed: int) -> Module:
    """`net`, or a copy whose sizes suit wide Vectors. It reads a row where a size is None."""
    layer = first_linear(net) if source.is_vector and source.spec.shape is None else None
    if layer is None:
        return net
    width = layer.in_features
    if not width:
        parts = sf.unwrap_udt(source.columns[0])
        sizes = df.where(source.columns[0].isNotNull()).select(
            sf.coalesce(parts["size"], sf.size(parts["values"]))
        )
        width = next((size for (size,) in sizes.take(1)), 0)
    if width > WIDEST_DENSE:
        sized(net := net.clone(), TensorType(FLOAT, (width,)), seed)
    return net
