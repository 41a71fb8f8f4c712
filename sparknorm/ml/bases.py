"""What the estimators share, and what the stages that hold a `Model` share."""

from typing import Any, ClassVar, Self, TypeVar

from pyspark import ml
from pyspark.sql import DataFrame, SparkSession

from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.frames.nets import checked_module
from sparknorm.ml.params import TensorParams, param
from sparknorm.ml.persistence import StoredStage
from sparknorm.ml.to_parquet import ToParquet
from sparknorm.models.model import Model
from sparknorm.models.params import inputs_of_params, params_of, task_of_params
from sparknorm.models.tasks import Task
from sparknorm.spark.internals import active_session, set_uid
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring import sql_function
from sparknorm.spark.scoring.transform import predictions

S = TypeVar("S", bound="ModelStage")


class ModuleEstimator(TensorParams, StoredStage):
    """An estimator that fits the net in its `module` param."""

    module = param("module", checked_module, "the net to fit; fitting changes only a copy")

    def _with_own_params(self, stage: S) -> S:
        """Give `stage` the uid of this estimator and the params they share, as MLlib does."""
        stage = self._copyValues(stage)
        set_uid(stage, self.uid)
        return stage

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return self._value("module"), {}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        self.setParams(module=module)


class ModelStage(TensorParams, StoredStage, ToParquet, ml.Model):
    """A `Model` as a stage. Its task and inputs are params; its net, like coefficients, is not."""

    _task_type: ClassVar[type[Task]]
    _net: Module | None = None

    @property
    def module(self) -> Module:
        """The net that transforms rows. It also predicts without Spark."""
        if self._net is None:
            raise ConfigError(f"{type(self).__name__}: set module")
        return self._net

    @property
    def model(self) -> Model:
        """The whole model with the params as they are now. It saves and predicts without Spark."""
        params = self._stated()
        task = task_of_params(self._task_type, params)
        return Model(self.module, task, inputs_of_params(self.module, task, params))

    def _set_model(self, model: Model) -> Self:
        own = params_of(model.task, model.inputs)
        return self.setParams(module=model.module, **{k: own[k] for k in own if self.hasParam(k)})

    def _transform(self, dataset: DataFrame) -> DataFrame:
        checked_dataframe(dataset, f"{type(self).__name__}.transform")
        return predictions(dataset, self.model, self._value("route"), self._value("engine"))

    def register(self, name: str, spark: SparkSession | None = None) -> None:
        """Make the model as it is now a SQL function of `spark`, by default the active session.

        `SELECT name(struct(*)).prediction FROM t` finds the model's columns in the struct by name,
        and gives a struct of the columns that `transform` adds. A Vector is an array there, and a
        row that `handleInvalid` would skip has nulls.
        """
        if not isinstance(name, str) or not name:
            raise ConfigError(f"register takes the name of the function, not {name!r:.80}")
        spark = spark or active_session()
        if spark is None:
            raise ConfigError("register needs a Spark session; start one first")
        sql_function.register(spark, name, self.model, self._value("engine"))

    def hasParam(self, paramName: str) -> bool:
        return paramName != "module" and super().hasParam(paramName)

    def getModule(self) -> Module:
        return self.module

    def setModule(self, value: Module) -> Self:
        self._net = checked_module(value)
        return self

    def setParams(self, **params: Any) -> Self:
        module = params.pop("module", None)
        if module is not None:
            self.setModule(module)
        return super().setParams(**params)

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return self._net, {}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        self._net = module
