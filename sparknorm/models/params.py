"""A model's task and inputs as the params of a Spark stage, and back."""

from collections.abc import Mapping
from typing import Any, TypeVar

from sparknorm.core.module import Module
from sparknorm.core.records import encode
from sparknorm.errors import ConfigError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.tasks import SupervisedTask, Task
from sparknorm.optim.fitting.settings import options_of, param_name

T = TypeVar("T", bound=Task)

_INPUT_PARAMS = {
    "inputShape": "shape",
    "image": "image",
    "handleInvalid": "handle_invalid",
    "timeZones": "time_zones",
}


def _column_params(task: Task) -> tuple[str, str]:
    is_supervised = isinstance(task, SupervisedTask)
    return ("featuresCol", "featuresCols") if is_supervised else ("inputCol", "inputCols")


def task_of_params(kind: type[T], params: Mapping[str, Any]) -> T:
    """`params` has those that are set."""
    if "outputCol" in params and "outputCols" in params:
        raise ConfigError("set outputCol or outputCols, not both")
    names = (name for name in options_of(kind) if param_name(name) in params)
    return kind(**{name: params[param_name(name)] for name in names})


def inputs_of_params(net: Module | None, task: Task, params: Mapping[str, Any]) -> Inputs:
    """`params` has those that are set. A user's `net` reads "features" unless they name others."""
    named = [name for name in (*_column_params(task), "inputMap") if name in params]
    if len(named) > 1:
        raise ConfigError(f"set {named[0]} or {named[1]}, not both")
    columns = params[named[0]] if named else None
    if columns is None and net is not None and isinstance(task, SupervisedTask):
        columns = None if net.takes_several and net.input_names else "features"
    others = {field: params[name] for name, field in _INPUT_PARAMS.items() if name in params}
    return Inputs(columns, **others)


def params_of(task: Task, inputs: Inputs) -> dict[str, Any]:
    """Those that differ from their defaults, in their JSON form."""
    params = {
        param_name(name): getattr(task, name)
        for name, option in options_of(type(task)).items()
        if getattr(task, name) != option.default
    }
    params |= {name: getattr(inputs, field) for name, field in _INPUT_PARAMS.items()}
    single, several = _column_params(task)
    if isinstance(inputs.columns, Mapping):
        params["inputMap"] = inputs.columns
    elif inputs.columns is not None:
        params |= (
            {single: inputs.columns[0]} if len(inputs.columns) == 1 else {several: inputs.columns}
        )
    return {name: encode(value) for name, value in params.items() if value is not None}
