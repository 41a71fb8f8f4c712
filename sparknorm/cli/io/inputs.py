"""What a job's model and table have to agree on: the columns, the shape and the image options."""

from dataclasses import dataclass, replace
from typing import Any

from sparknorm.arrays import Shape
from sparknorm.cli.io import catalog
from sparknorm.cli.io.reading import Table
from sparknorm.cli.job import config
from sparknorm.cli.job.nets import build_net
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TABLE, TensorType
from sparknorm.core.type_inference import in_form_for, table_columns
from sparknorm.errors import ConfigError, DataError
from sparknorm.files import located
from sparknorm.frames.inputs import Inputs
from sparknorm.models.model import Model
from sparknorm.spark import ImageOptions
from sparknorm.spark.columns.sources import Source


def open_given(job: config.Job, path: str, *, training: bool = False) -> Model:
    weights = located(job.model.weights) if job.model.weights else None
    return catalog.open_model(
        located(path), weights, shape=job.input.shape, outputs=job.model.outputs, training=training
    )


def tensor_inputs(table: Table, source: config.Input, stored: Inputs) -> Inputs:
    """How the table's features make one tensor. The job's options win over the `stored` ones."""
    shape = source.shape or stored.shape
    options = (stored.image.to_json() if stored.image else {}) | (source.image or {})
    if table.format != "images" and not options:
        return Inputs(table.features, shape, None, source.handle_invalid)
    options.pop("type", None)
    if shape is not None and len(shape) == 3:
        options = _image_options_for(shape, options.get("channels_last")) | options
    if "size" not in options:
        raise ConfigError("give the size of the images: --image-size, or size in [input.image]")
    image = checks.call_with_options(ImageOptions, options, "[input.image]")
    return Inputs(table.features, image.shape, image, source.handle_invalid)


def _image_options_for(shape: Shape, channels_last: bool | None) -> dict[str, Any]:
    """Those that the shape of a net's input implies."""
    if channels_last is None:
        channels_last = shape[0] not in (1, 3)
    channels, size = (shape[2], shape[:2]) if channels_last else (shape[0], shape[1:])
    if channels not in (1, 3):
        raise ConfigError(
            f"images have 1 or 3 channels, which do not fit rows of shape {shape}; "
            "check --shape and --channels-last"
        )
    order = "gray" if channels == 1 else "rgb"
    return {"size": size, "channel_order": order, "channels_last": channels_last}


@dataclass(frozen=True)
class Features:
    """A table, and how a net reads it. It `is_tensor` if its features are one tensor of floats."""

    table: Table
    inputs: Inputs
    is_tensor: bool = False

    def feeding(self, model: Model) -> Model:
        """`model`, reading these features."""
        return replace(model, inputs=self.inputs)

    def to_fit(self, section: config.Model, given: Model | None) -> Model:
        """The `given` model, or one of the job's layers, with the shape that its file will note."""
        inputs = replace(self.inputs, shape=self._row_shape()) if self.is_tensor else self.inputs
        net = given.module if given else build_net(section, inputs.shape)
        net = net.astype(section.dtype) if section.dtype else net
        return replace(given, module=net, inputs=inputs) if given else Model(net, inputs=inputs)

    def input_type(self, net: Module) -> Value:
        if self.is_tensor:
            return TensorType(FLOAT, self._row_shape())
        if table_columns(net) is not None:
            return TensorType(TABLE)
        return in_form_for(net, [kind for _, kind in self.inputs.by_input(net)])

    def _row_shape(self) -> Shape:
        """Where neither the job nor the schema says, the first row does."""
        df = self.table.df
        source = Source.of(df, self.table.features, self.inputs.shape, self.inputs.image)
        if source.row_shape is not None:
            return source.row_shape
        if df.isStreaming:
            raise ConfigError("give --shape, the shape of one row of the stream")
        row = df.select(source.columns[0].alias("x")).where("x IS NOT NULL").first()
        if row is None:
            raise DataError(f"{source.spec.label} has no rows")
        shape, value = [], row[0]
        while hasattr(value, "__len__"):
            shape.append(len(value))
            value = value[0] if len(value) else None
        return tuple(shape)
