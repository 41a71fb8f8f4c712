"""MLflow models that run without Spark, and training runs. Needs the `mlflow` extra.

A model holds the model's own safetensors file and names this module as its loader: no pickle.
"""

import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from sparknorm.core import model_file
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.core.signature import BYTES, INTEGER, TEXT, TensorType
from sparknorm.core.type_inference import InputTypes, named_outputs, table_columns
from sparknorm.errors import ConfigError, FormatError
from sparknorm.files import PathLike, draft_folder, is_remote, located, write_atomically
from sparknorm.foreign import OnnxModel, Tokenized
from sparknorm.formats.own_wheel import write_wheel
from sparknorm.formats.signature import exported_signature
from sparknorm.frames.inputs import Inputs
from sparknorm.models.model import Model
from sparknorm.models.stored import MLFLOW_FILE, implied_task, parts_in
from sparknorm.models.tasks import SupervisedTask

try:
    import mlflow
    from mlflow.entities import Metric, Param
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, DataType, Schema, TensorSpec
    from mlflow.types.schema import Array as ArrayType

    from sparknorm.formats.mlflow_frames import FramePyfunc, keep_requests_exact
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "MLflow support needs the mlflow package: pip install 'sparknorm[mlflow]'", name=error.name
    ) from error

__all__ = ["load", "log", "log_run", "save"]


class FittedStage(Protocol):
    """A Spark stage that holds a `Model`."""

    @property
    def model(self) -> Model: ...


def save(
    module: Module | Model | FittedStage, path: PathLike, input_shape: InputTypes | None = None
) -> None:
    """Write a new folder for `mlflow.pyfunc.load_model`.

    A `Model`, and any stage or net that reads a raw table, takes a frame of named columns and gives
    one of predictions. Any other net takes float32 tensors, and `input_shape` is the shape of one
    row. For several inputs give a list of shapes, or a dict.
    """
    target = located(path)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise ConfigError(f"{target} already exists")
    target.parent.mkdir(parents=True, exist_ok=True)
    is_local = isinstance(target, Path)
    target = Path(target).resolve() if isinstance(target, Path) else target
    with (
        _pyfunc_options(module, input_shape) as options,
        draft_folder(Path(str(target.parent) if is_local else tempfile.gettempdir())) as drafts,
    ):
        draft = drafts / "model"
        mlflow.pyfunc.save_model(str(draft), **options)
        if isinstance(target, Path):
            draft.replace(target)
            return
        # Without its MLmodel file, a folder that was cut short is no model.
        for file in sorted(
            filter(Path.is_file, draft.rglob("*")), key=lambda f: f.name == "MLmodel"
        ):
            write_atomically(target / file.relative_to(draft).as_posix(), file.read_bytes())


def log(
    module: Module | Model | FittedStage,
    input_shape: InputTypes | None = None,
    *,
    name: str = "model",
    registered_model_name: str | None = None,
) -> str:
    """Log what `save` writes to MLflow's active run and experiment, and return the model's URI."""
    with _pyfunc_options(module, input_shape) as options:
        logged = mlflow.pyfunc.log_model(
            name=name, registered_model_name=registered_model_name, **options
        )
    return str(logged.model_uri)


def load(model_uri: PathLike) -> Module:
    """The module of a model from `save`, `log` or `log_run`. It runs no code from the model."""
    with tempfile.TemporaryDirectory() as downloads:
        try:
            folder = mlflow.artifacts.download_artifacts(str(model_uri), dst_path=downloads)
        except mlflow.MlflowException as error:
            if not (is_remote(str(model_uri)) and "registered artifact repository" in str(error)):
                raise
            folder = model_uri  # MLflow does not know the scheme, but Spark may.
        except OSError:
            if not str(model_uri).startswith(("hdfs:", "viewfs:")):
                raise
            folder = model_uri  # MLflow needs Hadoop's native library for these, and Spark none.
        file = located(folder) / "data" / MLFLOW_FILE
        if not file.is_file():
            raise FormatError(f"{model_uri} is not an MLflow model of a sparknorm module")
        return model_file.from_bytes(file.read_bytes(), model_uri)


def log_run(
    params: Mapping[str, Any],
    history: Sequence[Mapping[str, float]],
    module: Module | Model | FittedStage,
    input_shape: InputTypes | None = None,
    *,
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> str:
    """Record a finished fit as a new run, with the model at `runs:/<id>/model`. Returns the id.

    Nested `params` get dotted names. Each key of `history` becomes a curve over its "epoch".
    The experiment, "sparknorm" by default, is created if need be. MLflow's active run,
    experiment and tracking URI stay as they are.
    """
    now = int(time.time() * 1000)
    metrics = [
        Metric(key, float(value), now, int(record["epoch"]))
        for record in history
        for key, value in record.items()
        if key != "epoch"
    ]
    with tempfile.TemporaryDirectory() as folder:
        save(module, Path(folder, "model"), input_shape)
        client, name = mlflow.MlflowClient(tracking_uri), experiment or "sparknorm"
        found = client.get_experiment_by_name(name)
        run = client.create_run(found.experiment_id if found else client.create_experiment(name))
        run_id, status = str(run.info.run_id), "FAILED"
        try:
            client.log_batch(run_id, metrics, list(_flattened(params)), synchronous=True)
            client.log_artifacts(run_id, folder)
            status = "FINISHED"
        finally:
            client.set_terminated(run_id, status)
    return run_id


def _flattened(params: Mapping[str, Any], prefix: str = "") -> Iterator[Any]:
    for key, value in params.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield Param(f"{prefix}{key}", str(value))


@contextmanager
def _pyfunc_options(
    given: Module | Model | FittedStage, input_shape: InputTypes | None
) -> Iterator[dict[str, Any]]:
    if isinstance(given, Module):
        model = Model(given, implied_task(given, Inputs()))
    else:
        model = given if isinstance(given, Model) else given.model
    predicts = isinstance(given, Model) and isinstance(model.task, SupervisedTask)
    takes_frames = table_columns(model.module) is not None or (predicts and input_shape is None)
    if takes_frames:
        described = {"signature": FramePyfunc(model).signature()}
    else:
        described = _of_tensors(model.module, input_shape)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        # MLflow wants an example to check the signature with, but ours comes from the module.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        Path(folder, MLFLOW_FILE).write_bytes(model.to_bytes(takes_frames=takes_frames))
        yield {
            "loader_module": __name__,
            "data_path": str(Path(folder, MLFLOW_FILE)),
            **described,
            # MLflow copies these files into the model's folder `code`, and installs from there.
            "code_paths": [str(wheel := write_wheel(Path(folder)))],
            "pip_requirements": [f"code/{wheel.name}", *_libraries_of(model.module)],
        }


def _libraries_of(module: Module) -> list[str]:
    """What serving needs beyond sparknorm's own dependencies."""
    is_wrapped = any(isinstance(layer, OnnxModel) for layer in module.modules().values())
    reads_text = any(isinstance(layer, Tokenized) for layer in module.modules().values())
    names = ["onnx", "onnxruntime"] * is_wrapped + ["tokenizers"] * reads_text
    return [f"{name}=={version(name)}" for name in names]


def _of_tensors(module: Module, input_shape: InputTypes | None) -> dict[str, Any]:
    inputs, outputs = exported_signature(module, input_shape)
    if len(outputs) == 1:  # A lone output is "output", whatever a Graph calls it.
        outputs = named_outputs(next(iter(outputs.values())))
    shapes = {name: list(kind.shape or ()) for name, kind in outputs.items()}
    return {
        "signature": ModelSignature(_input_schema(inputs), _output_schema(outputs)),
        "metadata": {"output_shapes": shapes},
    }


def _input_schema(types: Mapping[str, TensorType]) -> Any:
    """A lone tensor has no name, so that callers pass and get a plain array."""
    return Schema(
        [
            TensorSpec(
                kind.with_length(1).no_rows().dtype,
                (-1, *(-1 if size is None else size for size in kind.shape or ())),
                name if len(types) > 1 else None,
            )
            for name, kind in types.items()
        ]
    )


def _output_schema(types: Mapping[str, TensorType]) -> Any:
    """Declare each output as a column of nested arrays, one level for each axis of a row.

    `mlflow.pyfunc.spark_udf` takes its result type from this. Given a tensor, it would count the
    batch axis as one more level of nesting.
    """
    columns = []
    elements = {INTEGER: DataType.long, TEXT: DataType.string, BYTES: DataType.binary}
    for name, output in types.items():
        kind = elements.get(output.kind, DataType.float)
        for _ in output.shape or ():
            kind = ArrayType(kind)
        columns.append(ColSpec(kind, name if len(types) > 1 else None))
    return Schema(columns)


class _Pyfunc:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._predict = module.compile()

    def get_raw_model(self) -> Module:
        return self._module

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Value:
        # MLflow has checked the input against the signature, and put named tensors in its order.
        x = tuple(model_input.values()) if isinstance(model_input, dict) else model_input
        y = self._predict(x)
        return named_outputs(y) if isinstance(y, tuple) else y


def _load_pyfunc(data_path: str) -> _Pyfunc | FramePyfunc:
    """The entry point that MLflow looks for in a loader module."""
    with model_file.opened(Path(data_path).read_bytes(), data_path) as (module, header):
        model = Model(*parts_in(module, header))
    if not header.get("takes_frames", table_columns(module) is not None):
        return _Pyfunc(module)
    keep_requests_exact()
    return FramePyfunc(model)
