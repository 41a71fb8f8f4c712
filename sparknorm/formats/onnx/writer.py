"""From a module or a model to an ONNX file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparknorm import nn
from sparknorm.core.type_inference import InputTypes, table_columns
from sparknorm.files import PathLike, write_atomically
from sparknorm.formats.onnx.export import Export

if TYPE_CHECKING:
    from sparknorm.models.model import Model


def save(net: nn.Module | Model, path: PathLike, input_shape: InputTypes | None = None) -> None:
    """Write what `net.predict` computes as a float32 ONNX model with a free batch axis.

    A `Model` gets outputs that are named as the columns which it predicts. A raw table becomes an
    input for each column.

    `input_shape` is the shape of one row, with None for a free length. For several inputs give a
    list of shapes, or a dict. It may be left out where `net.signature()` knows all shapes.

    Raises:
        FormatError: With a list of the layers or the columns that ONNX cannot express. Nothing is
            written.
    """
    write_atomically(path, serialize(net, input_shape))


def serialize(net: nn.Module | Model, input_shape: InputTypes | None = None) -> bytes:
    """The content of the file that `save` writes."""
    if isinstance(net, nn.Module) and table_columns(net) is None:
        return Export(net, input_shape).content()
    # Only models and tables need pandas and pyarrow.
    from sparknorm.formats.onnx.write_models import ModelExport

    return ModelExport(net, input_shape).content()
