"""Opening and writing a model in whichever format its file name says."""

import importlib
import json
import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.model_file import opened
from sparknorm.core.module import Module
from sparknorm.core.tensor_file import model_bytes
from sparknorm.errors import ConfigError, FormatError, SparknormWarning
from sparknorm.files import AnyPath, check_writable, locked, write_atomically
from sparknorm.formats.hub import pretrained
from sparknorm.loading import module_of_stage, only_stage_of_ours

_PROTOTXT = (".prototxt", ".pt", ".pbtxt")
_OTHER_ENDINGS = (".caffemodel", ".bigdl", ".onnx", ".safetensors")
_WRITTEN_ENDINGS = (*_PROTOTXT, ".caffemodel", ".onnx", ".safetensors", ".json", ".png")


@dataclass
class Model:
    """A module, and what its file says about using it."""

    module: Module
    input_shape: Shape | None = None
    # What `sparknorm fit` or `train` noted, or a stage's params say: the input's columns and image
    # options, the task, its criterion and its threshold.
    job: dict[str, Any] = field(default_factory=dict)
    is_pretrained: bool = False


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
    if (path / "config.json").exists() if path.is_dir() else _is_hub_name(path):
        if weights or outputs:
            raise ConfigError(f"{path}: a pretrained model takes neither weights nor outputs")
        return Model(pretrained(path), shape, is_pretrained=True)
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
        return Model(module, shape or caffe.input_shape(path))
    if outputs or (weights is not None and suffix != ".bigdl"):
        raise ConfigError(f"{path}: outputs go with a Caffe net, and weights with Caffe or BigDL")
    if suffix == ".bigdl":
        return Model(_format("bigdl").load(path, weights), shape)
    if suffix == ".onnx":
        return Model(_onnx_module(path), shape or _format("onnx").input_shape(path))
    if path.is_dir():
        stage = only_stage_of_ours(path)
        return Model(module_of_stage(stage), shape, _job_of_stage(stage))
    with opened(path.read_bytes(), path) as (module, header):
        stored = checks.checked(
            "the model", "input_shape", checks.row_shape, header.get("input_shape")
        )
        return Model(module, shape or stored, dict(header.get("job", {})))


def _job_of_stage(stage: AnyPath) -> dict[str, Any]:
    """The params of a saved stage without which its net would give other predictions."""
    parts = (file for file in (stage / "metadata").iterdir() if file.name.startswith("part-"))
    try:
        params = json.loads(b"".join(file.read_bytes() for file in parts))["paramMap"]
    except (KeyError, ValueError):
        raise FormatError(f"{stage}: the stage's metadata is damaged") from None
    names = ("image", "criterion", "threshold")
    job = {name: params[name] for name in names if params.get(name) is not None}
    return job | {"task": "classification"} if "threshold" in job else job


def _is_hub_name(path: AnyPath) -> bool:
    """Such as "owner/name". A mistyped path must not be sent to the hub, as far as we can tell."""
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


def save_model(
    model: Model, path: AnyPath, *, overwrite: bool = True, based_on: bytes | None = None
) -> None:
    """Write the files of `model`. Without `overwrite`, one that appeared since `check_free` stays.

    The model may have taken hours, so it then goes under another name, which the error gives.
    `based_on` is what `path` held when an update of it began. If that has changed, it stays too.
    """
    files, contents = files_of(path), _contents(model, path)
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


def _contents(model: Model, path: AnyPath) -> list[bytes]:
    """The bytes of each of `files_of(path)`."""
    if len(files := files_of(path)) == 2:
        with tempfile.TemporaryDirectory() as folder:
            drafts = [Path(folder, file.name) for file in files]
            _format("caffe").save(model.module, *drafts, input_shape=model.input_shape)
            return [draft.read_bytes() for draft in drafts]
    if path.suffix.lower() == ".onnx":
        if model.input_shape is None:
            raise ConfigError("ONNX needs the shape of one row; give it with --shape")
        return [_format("onnx").serialize(model.module, model.input_shape)]
    return [model_bytes(model.module, input_shape=model.input_shape, job=model.job)]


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
