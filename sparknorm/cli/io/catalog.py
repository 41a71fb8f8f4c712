"""Opening and writing a model in whichever format its file name says."""

import importlib
import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparknorm.arrays import Shape
from sparknorm.core.model_file import opened
from sparknorm.core.module import Module
from sparknorm.core.tensor_file import parsed
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, FormatError, SparknormWarning
from sparknorm.files import AnyPath, check_writable, located, locked, write_atomically
from sparknorm.formats.hub import pretrained
from sparknorm.frames.inputs import Inputs, column_names
from sparknorm.models.model import Model
from sparknorm.models.stored import parts_in
from sparknorm.models.tasks import FeatureExtraction, SupervisedTask
from sparknorm.nn import ColumnScaler

_PROTOTXT = (".prototxt", ".pt", ".pbtxt")
_OTHER_ENDINGS = (".caffemodel", ".bigdl", ".onnx", ".safetensors")
_REPORT_ENDINGS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".html")
_REPORT_STARTS = (b"\x89PNG", b"<?xml", b"%PDF", b"\xff\xd8\xff", b"<!doctype html")
_WRITTEN_ENDINGS = (*_PROTOTXT, ".caffemodel", ".onnx", ".safetensors", *_REPORT_ENDINGS, ".json")


def _format(name: str) -> Any:
    """Imported on demand, as each brings a large dependency."""
    return importlib.import_module(f"sparknorm.formats.{name}")


def is_prototxt(path: AnyPath) -> bool:
    return path.suffix.lower() in _PROTOTXT


def open_model(
    path: AnyPath,
    weights: AnyPath | None = None,
    *,
    shape: Shape | None = None,
    outputs: Sequence[str] | None = None,
    training: bool = False,
    weightless: bool = False,
) -> Model:
    """`weights` is a caffemodel, or BigDL's weights file. `shape` overrides the file's.

    A prototxt without weights takes the caffemodel of the same name. With `weightless` there may
    be none, and the fillers then give the weights, as they always do for `training`.
    """
    suffix = path.suffix.lower()
    if is_pretrained(path):
        if weights or outputs:
            raise ConfigError(f"{path}: a pretrained model takes neither weights nor outputs")
        return Model(pretrained(path), inputs=Inputs(shape=shape))
    if not path.exists():
        raise FormatError(f"there is no model at {path}")
    if suffix == ".caffemodel":
        if not (net := path.with_suffix(".prototxt")).exists():
            raise ConfigError(
                f"{path} holds only weights: give the prototxt as the model, and this as --weights"
            )
        path, weights = net, path
    if is_prototxt(path):
        if weights is None and not training:
            if (beside := path.with_suffix(".caffemodel")).exists():
                weights = beside
            elif not weightless:
                raise ConfigError(
                    f"{path} holds no weights and there is no {beside}; give --weights"
                )
        caffe, phase = _format("caffe"), "TRAIN" if training else "TEST"
        module = caffe.load(path, weights, phase=phase, outputs=outputs, input_shape=shape)
        return Model(module, inputs=Inputs(shape=shape or caffe.input_shape(path)))
    if outputs or (weights is not None and suffix != ".bigdl"):
        raise ConfigError(f"{path}: outputs go with a Caffe net, and weights with Caffe or BigDL")
    if suffix == ".bigdl":
        return Model(_format("bigdl").load(path, weights), inputs=Inputs(shape=shape))
    if suffix == ".onnx":
        module = _onnx_module(path)
        return Model(module, inputs=Inputs(shape=shape or _format("onnx").input_shape(path)))
    model = Model.load(path) if path.is_dir() else _in_file(path)
    return replace(model, inputs=replace(model.inputs, shape=shape or model.inputs.shape))


def _in_file(path: AnyPath) -> Model:
    """A net that was saved alone gives its plain output, unless it takes a raw table."""
    with opened(path.read_bytes(), path) as (module, header):
        model = Model(*parts_in(module, header))
    is_implied = isinstance(model.task, SupervisedTask) and "task" not in header.get("job", header)
    if is_implied and table_columns(module) is None:
        return replace(model, task=FeatureExtraction())
    return model


def columns_of(model: Model) -> tuple[str, ...] | None:
    """The columns that a model names for its inputs, in order."""
    columns = model.inputs.columns
    parts = columns.values() if isinstance(columns, Mapping) else [columns]
    return tuple(name for part in parts if part for name in column_names(part)) or None


def last_batch(model: Model, path: AnyPath) -> dict[str, Any]:
    """What the file of a scaler notes about the last batch that it counted."""
    if path.is_dir() or not isinstance(model.module, ColumnScaler):
        return {}
    with parsed("model", path.read_bytes(), path) as (header, _):
        return {key: header.get("job", header).get(key) for key in ("last_batch", "last_digest")}


def is_pretrained(path: AnyPath) -> bool:
    """Whether this is a folder of Hugging Face's, or a name such as "owner/name"."""
    if path.is_dir():
        return (path / "config.json").exists()
    # A mistyped path must not be sent to the hub, as far as we can tell.
    is_file_name = path.suffix.lower() in (*_PROTOTXT, *_OTHER_ENDINGS)
    looks_right = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) is not None
    return looks_right and not is_file_name and not path.parent.exists()


def _onnx_module(path: AnyPath) -> Module:
    """Layers if they can be imported, and otherwise the wrapped file."""
    onnx = _format("onnx")
    try:
        module: Module = onnx.load(path)
    except FormatError as error:
        module = onnx.wrap(path)
        reason = str(error).removeprefix(f"{path}: ").splitlines()[:-1][:2]
        warnings.warn(
            f"{path} will run in onnxruntime, for inference only, as "
            + " ".join(line.strip(" -") for line in reason or ["it cannot be imported"]),
            SparknormWarning,
            stacklevel=3,
        )
    return module


def files_of(path: AnyPath) -> list[AnyPath]:
    """What `save_model` will write."""
    if is_prototxt(path) or path.suffix.lower() == ".caffemodel":
        return [
            path if is_prototxt(path) else path.with_suffix(".prototxt"),
            path.with_suffix(".caffemodel"),
        ]
    if path.suffix.lower() not in (".safetensors", ".onnx"):
        raise ConfigError(f"cannot write {path}: end the name in .safetensors, .onnx or .prototxt")
    return [path]


def check_free(paths: Iterable[AnyPath], overwrite: bool) -> None:
    """Refuse, before any work is done, a file that cannot or must not be written."""
    for path in paths:
        if path.is_dir():
            raise ConfigError(f"{path} is a folder, where a file should go")
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} exists; give --overwrite to replace it")
        ending = path.resolve().suffix.lower()
        if path.exists() and ending[1:].isalpha() and ending not in _WRITTEN_ENDINGS:
            raise ConfigError(f"{path.resolve()} is not an earlier output; it stays as it is")
        if not isinstance(path, Path):
            check_writable(path)
            continue
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ConfigError(f"cannot write {path}, as {folder} is not a writable folder")


def check_replaceable(path: AnyPath) -> None:
    """Refuse to put a plot or a page in the place of any other kind of file."""
    if path.exists() and (path.is_dir() or not path.read_bytes().startswith(_REPORT_STARTS)):
        raise ConfigError(f"{path} is not an earlier output; it stays as it is")


def content_before_update(source: str | None, path: AnyPath) -> bytes | None:
    """`based_on` for `save_model`, if a job saves over its `source`. Ask before opening that."""
    is_in_place = source and path.exists() and located(source).resolve() == path.resolve()
    return path.read_bytes() if is_in_place else None


def save_model(
    model: Model,
    path: AnyPath,
    *,
    overwrite: bool = True,
    based_on: bytes | None = None,
    **notes: Any,
) -> None:
    """Write the files of `model`. Without `overwrite`, one that appeared since `check_free` stays.

    The model may have taken hours, so it then goes under another name, which the error gives.
    `based_on` is what `path` held when an update of it began. If that has changed, it stays too.
    """
    files, contents = files_of(path), _contents(model, path, notes)
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    # A remote lock outlives a killed holder, so it is taken only where one move is not enough.
    needs_lock = isinstance(path, Path) or based_on is not None or len(files) > 1
    try:
        with locked(files[0]) if needs_lock else nullcontext():
            if based_on is not None and path.read_bytes() != based_on:
                raise ConfigError(
                    f"another job changed {path} during this update, which was not saved; "
                    "run it again"
                )
            _write_all(files, contents, overwrite)
    except FileExistsError as error:
        spare = path.with_stem(f"{path.stem}-{uuid.uuid4().hex[:8]}")
        _write_all(files_of(spare), contents, overwrite=False)
        raise ConfigError(
            f"{error.filename} appeared during this run and stays, as there is no --overwrite; "
            f"this run's model is in {spare}"
        ) from None


def _contents(model: Model, path: AnyPath, notes: dict[str, Any]) -> list[bytes]:
    """The bytes of each of `files_of(path)`."""
    if len(files := files_of(path)) == 2:
        with tempfile.TemporaryDirectory() as folder:
            drafts = [Path(folder, file.name) for file in files]
            _format("caffe").save(model.module, *drafts, input_shape=model.inputs.shape)
            return [draft.read_bytes() for draft in drafts]
    if path.suffix.lower() == ".onnx":
        if table_columns(model.module) is not None:
            return [_format("onnx.writer").serialize(model)]
        if model.inputs.shape is None:
            raise ConfigError("ONNX needs the shape of one row; give it with --shape")
        return [_format("onnx.writer").serialize(model.module, model.inputs.shape)]
    return [model.to_bytes(**notes)]


def _write_all(files: Sequence[AnyPath], contents: Sequence[bytes], overwrite: bool) -> None:
    """Write a Caffe net's weights first, and take them back if its prototxt cannot follow."""
    if len(files) == 1:
        write_atomically(files[0], contents[0], replace=overwrite)
        return
    prototxt, weights = files
    before = weights.read_bytes() if overwrite and weights.exists() else None
    write_atomically(weights, contents[1], replace=overwrite)
    try:
        write_atomically(prototxt, contents[0], replace=overwrite)
    except BaseException:
        if before is None:
            weights.resolve().unlink()
        else:
            write_atomically(weights, before)
        raise
