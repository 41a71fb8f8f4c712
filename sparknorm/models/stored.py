"""A model's task and inputs in a file's header or a stage's metadata, of any release."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sparknorm import nn
from sparknorm.core import model_file
from sparknorm.core.records import decode, encode
from sparknorm.core.signature import Meaning
from sparknorm.core.type_inference import probe, table_columns
from sparknorm.errors import FormatError
from sparknorm.files import AnyPath, PathLike, located
from sparknorm.frames.inputs import Inputs
from sparknorm.loading import module_of_stage, only_stage_of_ours
from sparknorm.models.params import inputs_of_params, task_of_params
from sparknorm.models.tasks import Classification, FeatureExtraction, Regression, Task
from sparknorm.nn.criteria.classification import class_names_of, output_meaning
from sparknorm.optim.fitting.recipe import LABEL_UNITS
from sparknorm.optim.fitting.settings import History

MLFLOW_FILE = "module.safetensors"
_TASK_OF_STAGE: dict[str, type[Task]] = {
    "NNClassificationModel": Classification,
    "NNRegressionModel": Regression,
    "ModuleTransformer": FeatureExtraction,
    "ScalerModel": FeatureExtraction,
}


class Parts(NamedTuple):
    """The fields of a `Model`."""

    module: nn.Module
    task: Task
    inputs: Inputs
    history: History


def header(task: Task, inputs: Inputs, history: History) -> dict[str, object]:
    return {"task": task.to_json(), "inputs": inputs.to_json(), "history": encode(history)}


def parts_at(path: PathLike) -> Parts:
    path = located(path)
    if path.is_dir() and (path / "MLmodel").exists():
        path = path / "data" / MLFLOW_FILE
    if path.is_dir():
        return _of_stage(only_stage_of_ours(path))
    with model_file.opened(path.read_bytes(), path) as (module, found):
        return parts_in(module, found)


def parts_in(module: nn.Module, found: Mapping[str, Any]) -> Parts:
    """From a model file's header."""
    if "task" in found:
        task, inputs = Task.parse(found["task"]), Inputs.parse(found["inputs"])
        return Parts(module, task, inputs, decode(found["history"]))
    # A module that was saved alone, or with the notes that the commands of 0.2 kept as "job".
    job = found.get("job", {})
    columns, shape = job.get("columns"), found.get("input_shape")
    if isinstance(module, nn.ColumnScaler):
        outputs = task_of_params(FeatureExtraction, job.get("outputs") or {})
        return Parts(module, outputs, Inputs(module.columns), [])
    if columns and module.takes_several and module.input_names:
        columns = dict(zip(module.input_names, columns, strict=True))
    inputs = Inputs(columns, shape or None, job.get("image"))
    return Parts(module, implied_task(module, inputs, job), inputs, [])


def implied_task(module: nn.Module, inputs: Inputs, job: Mapping[str, Any] | None = None) -> Task:
    """The task of a net that names its classes or ends in a label's units, or that `job` notes."""
    job = job or {}
    kind = job.get("task")
    if kind is None and any(layer.name == LABEL_UNITS for layer in module.modules().values()):
        kind = "regression"
    # Probabilities with names may be those of several labels at once.
    elif kind is None and len(class_names_of(module) or ()) > 1:
        is_one_choice = table_columns(module) or output_meaning(module) is Meaning.SCORES
        kind = "classification" if is_one_choice else None
    label, criterion = job.get("label", "label"), job.get("criterion")
    if kind == "classification":
        return Classification(label, criterion=criterion, threshold=job.get("threshold"))
    if kind == "regression":
        return sized_regression(Regression(label, criterion=criterion), module, inputs)
    return FeatureExtraction()


def sized_regression(task: Regression, module: nn.Module, inputs: Inputs) -> Regression:
    """`task`, predicting an array if the net gives more than one number a row."""
    shape = None if module.takes_several or table_columns(module) else inputs.shape
    types = tuple(module.signature(shape).inputs.values())
    output = probe(module, types if module.takes_several else types[0])
    values = None if output is None else (task.criterion or nn.MSE()).estimates(output)
    is_scalar = values is None or all(size == 1 for size in values.shape[1:])
    return task if is_scalar else replace(task, prediction_type="array<double>")


def _of_stage(stage: AnyPath) -> Parts:
    files = (file for file in (stage / "metadata").iterdir() if file.name.startswith("part-"))
    try:
        metadata = json.loads(b"".join(file.read_bytes() for file in files))
        name, params = metadata["class"].rpartition(".")[2], metadata["paramMap"]
        history = metadata["sparknorm"].get("history", [])
    except (KeyError, ValueError):
        raise FormatError(f"{stage}: the stage's metadata is damaged") from None
    if name not in _TASK_OF_STAGE:
        raise FormatError(f"{stage} holds a {name}, which is not a fitted model")
    module, task = module_of_stage(stage), task_of_params(_TASK_OF_STAGE[name], params)
    return Parts(module, task, inputs_of_params(module, task, params), history)
