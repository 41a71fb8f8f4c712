"""A caller's rows as a trainer takes them: in the net's order of inputs, and in its types."""

import dataclasses
from itertools import repeat

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.graph import numbers_in
from sparknorm.core.inference import in_accepted_form, ragged_values
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType, object_array
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import output_types, sized, unsized_layers, wanted_types
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.foreign.base import Wrapped


def training_dtype(module: Module) -> np.dtype[np.floating]:
    """The type of the net's parameters. Raises ConfigError if a fit could not do what is asked."""
    wrapped = [layer for layer in module.modules().values() if isinstance(layer, Wrapped)]
    if unfrozen := [layer for layer in wrapped if layer.was_unfrozen]:
        raise ConfigError(
            f"{unfrozen[0].label} was unfrozen, but a wrapped model passes no gradient back, so it "
            "cannot be trained; freeze it, and train the layers after it"
        )
    fixed = {id(member) for layer in wrapped for member in layer.modules().values()}
    if all(owner.frozen or id(owner) in fixed for _, owner, _ in module.parameter_slots()):
        raise ConfigError(
            f"{module.label} has nothing to train: no parameters, or only frozen ones; add a head, "
            "as in nn.Sequential(module, nn.Linear(None, outputs)), or call unfreeze()"
        )
    return np.result_type(*{array.dtype for array in module.parameters().values()})


def training_inputs(net: Module, x: Value, dtype: np.dtype[np.floating]) -> tuple[Value, Value]:
    """The batch or the tuple of batches, with floats in `dtype`, and the type of each."""
    x = in_accepted_form(net, x)
    if isinstance(x, dict):
        names = net.input_names or tuple(x)
        if set(names) != x.keys():
            raise ShapeError(f"{net.label}: expected the inputs {', '.join(names)}, got {list(x)}")
        x = tuple(x[name] for name in names)
    wanted = arrays_in(wanted_types(trace(net, x)))
    pairs = [_typed(kind, part, dtype) for kind, part in zip(wanted, arrays_in(x), strict=True)]
    batches, types = zip(*pairs, strict=True)
    return (batches, types) if isinstance(x, tuple) else (batches[0], types[0])


def _typed(
    wanted: TensorType, values: Value, dtype: np.dtype[np.floating]
) -> tuple[Array, TensorType]:
    batch = wanted.batch(values)
    if wanted.kind not in (FLOAT, INTEGER):
        return batch, wanted
    dtype = dtype if wanted.kind == FLOAT else np.dtype(np.int64)  # type: ignore[assignment]
    if not wanted.varies:
        return batch.astype(dtype, copy=False), TensorType(wanted.kind, batch.shape[1:])
    rows = object_array([np.atleast_1d(np.asarray(row, dtype)) for row in batch])
    if len(inner := {row.shape[1:] for row in rows}) > 1:
        raise ShapeError(f"only the first axis of a row may vary in length, got {sorted(inner)}")
    return rows, TensorType(wanted.kind, (None, *inner.pop()) if inner else wanted.shape)


def with_id_counts(types: Value, counts: Value) -> Value:
    """The types, with the `id_count` of each integer input taken from a list for all inputs."""
    remaining = iter(counts)

    def counted(kind: TensorType) -> TensorType:
        count = int(next(remaining))
        return dataclasses.replace(kind, id_count=count) if kind.kind == INTEGER else kind

    return map_arrays(counted, types)


def trial_net(net: Module, types: Value) -> Module | None:
    """`net`, or a copy with its open sizes filled in just to check shapes.

    None if that takes a shape that `types` lack.
    """
    if not unsized_layers(net):
        return net
    if any(kind.shape is None for kind in arrays_in(types)):
        return None
    sized(copy := net.clone(), with_id_counts(types, repeat(1)), seed=0)
    return copy


def empty_output(net: Module, types: Value) -> Value:
    """Arrays with no rows in the form of the net's output, against which to check targets."""
    graph = trace(net, types)
    ragged = ragged_values(graph)
    for value, kind in zip(numbers_in(graph.inputs), arrays_in(types), strict=True):
        if kind.varies and value not in ragged:
            raise DataError(
                f"{net.label} can train on rows of different lengths only where a layer that "
                "takes them comes first, such as Embedding(..., pooling='mean')"
            )
    return map_arrays(TensorType.no_rows, output_types(graph, types))
