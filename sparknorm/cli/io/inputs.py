"""What a job's model and table have to agree on: the columns, the shape and the image options."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from sparknorm.arrays import Shape
from sparknorm.cli.io.reading import Table
from sparknorm.cli.job import config
from sparknorm.cli.job.nets import build_net
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.errors import ConfigError, DataError
from sparknorm.files import located
from sparknorm.formats import catalog
from sparknorm.spark import ImageOptions
from sparknorm.spark.columns.sources import Source


def open_given(job: config.Job, path: str, *, training: bool = False) -> catalog.Model:
    weights = located(job.model.weights) if job.model.weights else None
    return catalog.open_model(
        located(path), weights, shape=job.input.shape, outputs=job.model.outputs, training=training
    )


def remembered(source: config.Input, model: catalog.Model | None) -> config.Input:
    """The job's input section, with what it leaves out taken from the model's file."""
    if model is None:
        return source
    image = {**(model.job.get("image") or {}), **(source.image or {})}
    columns = source.columns or model.job.get("columns")
    return dataclasses.replace(source, columns=columns, image=image or None)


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
    table: Table
    shape: Shape | None
    image: ImageOptions | None
    handle_invalid: str

    @classmethod
    def of(cls, table: Table, source: config.Input, model: catalog.Model | None) -> "Features":
        shape = model.input_shape if model else source.shape
        if table.format != "images" and not source.image:
            return cls(table, shape, None, source.handle_invalid)
        options: dict[str, Any] = {k: v for k, v in (source.image or {}).items() if k != "type"}
        if shape is not None and len(shape) == 3:
            options = _image_options_for(shape, options.get("channels_last")) | options
        if "size" not in options:
            raise ConfigError("give the size of the images: --image-size, or size in [input.image]")
        image = checks.call_with_options(ImageOptions, options, "[input.image]")
        return cls(table, image.shape, image, source.handle_invalid)

    def params(self, single: str, several: str) -> dict[str, Any]:
        """For a stage that names its columns by these two params."""
        names = self.table.features
        columns = {single: names[0]} if len(names) == 1 else {several: names}
        return {
            **columns,
            "inputShape": self.shape,
            "image": self.image,
            "handleInvalid": self.handle_invalid,
        }

    def input_type(self) -> Value:
        return TensorType(FLOAT, self.row_shape())

    def row_shape(self) -> Shape:
        """Where neither the job nor the schema says, the first row does."""
        source = Source.of(self.table.df, self.table.features, self.shape, self.image)
        if source.row_shape is not None:
            return source.row_shape
        if self.table.df.isStreaming:
            raise ConfigError("give --shape, the shape of one row of the stream")
        row = self.table.df.select(source.columns[0].alias("x")).where("x IS NOT NULL").first()
        if row is None:
            raise DataError(f"{source.spec.label} has no rows")
        shape, value = [], row[0]
        while hasattr(value, "__len__"):
            shape.append(len(value))
            value = value[0] if len(value) else None
        return tuple(shape)

    def model(self, section: config.Model, given: catalog.Model | None) -> catalog.Model:
        """The `given` model, or one built from the job's layers, noting what it reads."""
        shape = self.row_shape()
        module = given.module if given else build_net(section.layers or (), shape)
        module = module.astype(section.dtype) if section.dtype else module
        job = {"columns": self.table.features, "image": self.image and self.image.to_json()}
        return catalog.Model(module, shape, (given.job if given else {}) | job)
