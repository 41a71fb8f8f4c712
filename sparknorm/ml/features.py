"""Stages for feature pipelines."""

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparknorm.core import checks
from sparknorm.core.type_inference import table_columns, unsized_layers
from sparknorm.errors import ConfigError
from sparknorm.ml.bases import ModelStage, ModuleEstimator
from sparknorm.ml.params import NAME, NAMES, TensorParams, param, params_for, with_params
from sparknorm.models.params import inputs_of_params
from sparknorm.models.tasks import FeatureExtraction
from sparknorm.optim.fitting.settings import options_of
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.statistics.batch_norm import fit_statistics

_OUTPUT_PARAMS = params_for(options_of(FeatureExtraction))
_TOP_K = {"topK": _OUTPUT_PARAMS.pop("topK")}


@with_params(_OUTPUT_PARAMS)
class _ColumnParams(TensorParams):
    inputCol = param("inputCol", NAME, "a Vector, array, scalar, text or binary column")
    inputCols = param("inputCols", NAMES, "scalar columns, read in this order as one vector")


@with_params(_TOP_K)
class ModuleTransformer(_ColumnParams, ModelStage):
    """Adds the output of `module.predict` for each row. It starts no job, and takes streams."""

    __module__ = "sparknorm.ml"  # Saved pipelines hold this path.
    _task_type = FeatureExtraction

    def _transform(self, dataset: DataFrame) -> DataFrame:
        checked_dataframe(dataset, "ModuleTransformer.transform")
        knows_columns = self.module.takes_several or table_columns(self.module) is not None
        if not (knows_columns or self.isSet("inputMap")):
            self._one_of("inputCol", "inputCols")
        return super()._transform(dataset)


class BatchNormEstimator(_ColumnParams, ModuleEstimator, Estimator[ModuleTransformer]):
    """Gives a `ModuleTransformer` whose BatchNorm layers hold the statistics of the whole table."""

    __module__ = "sparknorm.ml"

    ddof = param("ddof", checks.integer(0), "the variance divides by the count minus this", 1)

    def _fit(self, dataset: DataFrame) -> ModuleTransformer:
        checked_dataframe(dataset, "BatchNormEstimator.fit")
        module = self._value("module")
        if module is None:
            raise ConfigError("BatchNormEstimator: set module")
        stage = self._with_own_params(ModuleTransformer()).setModule(module)
        if not unsized_layers(module):
            stage.transform(dataset)  # Schema errors come before any job.
        inputs = inputs_of_params(module, FeatureExtraction(), self._stated())
        fitted = fit_statistics(
            module,
            dataset,
            inputs.columns or self._one_of("inputCol", "inputCols"),
            ddof=self._value("ddof"),
            input_shape=inputs.shape,
            image=inputs.image,
            handle_invalid=inputs.handle_invalid,
            route=self._value("route"),
        )
        return stage.setModule(fitted)
