"""From a `Model` to the Spark stage that runs it."""

from typing import Any

from sparknorm.errors import ConfigError
from sparknorm.ml.features import ModuleTransformer
from sparknorm.ml.predictors import NNClassificationModel, NNRegressionModel
from sparknorm.ml.scaler import ScalerModel
from sparknorm.models.model import Model
from sparknorm.models.params import params_of
from sparknorm.nn import ColumnScaler

_STAGES = (NNClassificationModel, NNRegressionModel, ModuleTransformer)


def as_stage(model: Model) -> Any:
    """The stage that gives on a Spark DataFrame what `model.predict` gives on a frame.

    It is an `NNClassificationModel`, an `NNRegressionModel`, a `ScalerModel`, or for any other
    net a `ModuleTransformer`. The `model` of a stage leads back.
    """
    if not isinstance(model, Model):
        raise ConfigError(f"as_stage takes a sparknorm.Model, not {type(model).__name__}")
    if isinstance(model.module, ColumnScaler) and model.module.columns:
        params = params_of(model.task, model.inputs)
        outputs = {name: value for name, value in params.items() if name.startswith("output")}
        return ScalerModel.fromModule(model.module, **outputs)
    stage = next(kind for kind in _STAGES if isinstance(model.task, kind._task_type))
    return stage()._set_model(model)
