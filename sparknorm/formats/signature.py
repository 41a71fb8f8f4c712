"""The names and types of a module's inputs and outputs, which exported models must declare."""

from collections.abc import Iterator, Mapping
from itertools import count

from sparknorm import nn
from sparknorm.core import type_inference
from sparknorm.core.signature import BYTES, TEXT, Signature
from sparknorm.core.type_inference import InputTypes
from sparknorm.errors import ConfigError, FormatError


def exported_signature(net: nn.Module, input_shape: InputTypes | None) -> Signature:
    """`net.signature`, in which every input is numeric and has a shape.

    Only a Graph lends its names to its inputs. Those of another module are the keys of
    `input_shape`, or are numbered.
    """
    names: Iterator[str] | None = None
    if net.takes_several and not isinstance(net, nn.Graph) and input_shape is not None:
        if not isinstance(input_shape, Mapping):
            names = (f"input_{index}" for index in count())
        elif set(input_shape) != set(net.input_names or input_shape):
            names, input_shape = iter(input_shape), list(input_shape.values())
    inputs, outputs = type_inference.signature_of(net, input_shape)
    for name, kind in inputs.items():
        if kind.kind in (TEXT, BYTES):
            raise FormatError(f"{net.label}: the input {name!r} holds {kind.kind}, not numbers")
        if kind.shape is None:
            raise ConfigError(
                f"{net.label}: give input_shape, as the layers do not tell the shape of {name!r}"
            )
    return Signature(dict(zip(names or inputs, inputs.values(), strict=False)), outputs)
