"""What the estimators share, and what the models share."""

from typing import Any, Self, TypeVar

from pyspark.sql import DataFrame

from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.ml.params import TensorParams, param
from sparknorm.ml.persistence import StoredStage
from sparknorm.ml.to_parquet import ToParquet
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.inputs import Columns
from sparknorm.spark.platform.internals import set_uid
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring.nets import checked_module

M = TypeVar("M", bound="ModuleModel")


class ModuleEstimator(TensorParams, StoredStage):
    """An estimator that fits the net in its `module` param."""

    module = param("module", checked_module, "the net to fit; fitting changes only a copy")

    def _module(self) -> Module:
        if not self.isSet("module"):
            raise ConfigError(f"{type(self).__name__}: set module")
        return checked_module(self.getOrDefault("module"))

    def _check_dataset(self, dataset: DataFrame) -> None:
        checked_dataframe(dataset, f"{type(self).__name__}.fit")

    def _with_own_params(self, model: M) -> M:
        """Give `model` the uid of this estimator and the params they share, as MLlib does."""
        model = self._copyValues(model)
        set_uid(model, self.uid)
        return model

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return self._value("module"), {}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        self.setParams(module=module)


class ModuleModel(TensorParams, StoredStage, ToParquet):
    """A stage that runs a net. Like an MLlib model's coefficients, the net is not a param."""

    _net: Module | None = None

    @property
    def module(self) -> Module:
        """The net that transforms rows. It also predicts without Spark."""
        if self._net is None:
            raise ConfigError(f"{type(self).__name__}: set module")
        return self._net

    def _check_dataset(self, dataset: DataFrame) -> None:
        checked_dataframe(dataset, f"{type(self).__name__}.transform")

    def _input_columns(self, single: str, several: str) -> Columns:
        encoder = encoder_of(self.module)
        return super()._input_columns(single, several) if encoder is None else encoder.columns

    def hasParam(self, paramName: str) -> bool:
        return paramName != "module" and super().hasParam(paramName)

    def getModule(self) -> Module:
        return self.module

    def setModule(self, value: Module) -> Self:
        self._net = checked_module(value)
        return self

    def setParams(self, **params: Any) -> Self:
        if (module := params.pop("module", None)) is not None:
            self.setModule(module)
        return super().setParams(**params)

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return self._net, {}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        self._net = module
