"""Stages for feature pipelines."""

from pyspark.ml import Estimator, Model
from pyspark.sql import DataFrame

from sparknorm.core import checks
from sparknorm.core.type_inference import unsized_layers
from sparknorm.errors import ConfigError
from sparknorm.frames.outputs import OUTPUT_TYPE
from sparknorm.ml.bases import ModuleEstimator, ModuleModel
from sparknorm.ml.params import NAME, NAMES, TensorParams, param
from sparknorm.ml.top_classes import add_top_classes
from sparknorm.spark.columns.inputs import Columns, source_for
from sparknorm.spark.scoring.transform import transform
from sparknorm.spark.statistics.batch_norm import fit_statistics


class _ColumnParams(TensorParams):
    inputCol = param("inputCol", NAME, "a Vector, array, scalar, text or binary column")
    inputCols = param("inputCols", NAMES, "scalar columns, read in this order as one vector")
    outputCol = param(
        "outputCol", NAME, "the column to add; each row's tensor is written flat", "output"
    )
    outputCols = param(
        "outputCols", NAMES, "one scalar column for each value; these may replace inputs"
    )
    outputType = param(
        "outputType",
        OUTPUT_TYPE,
        "vector, array, array<float> or array<double>; by default Vector for Vector, else array",
    )


class ModuleTransformer(_ColumnParams, ModuleModel, Model):
    """Adds the output of `module.predict` for each row. It starts no job, and takes streams."""

    __module__ = "sparknorm.ml"  # Saved pipelines hold this path.

    topK = param(
        "topK",
        checks.integer(1),
        "give a classifier's likeliest classes in place of its scores: an array of up to this many "
        "structs with a label and a probability",
    )

    def _transform(self, dataset: DataFrame) -> DataFrame:
        self._check_dataset(dataset)
        module, invalid = self.module, self._value("handleInvalid")
        is_named = any(map(self.isSet, ("inputCol", "inputCols", "inputMap")))
        columns: Columns
        if module.takes_several and module.input_names and not is_named:
            columns = {name: name for name in module.input_names}
        else:
            columns = self._input_columns("inputCol", "inputCols")
        shape, image = self._value("inputShape"), self._value("image")
        source = source_for(module, dataset, columns, shape, image, invalid)
        output, kind = self._one_of("outputCol", "outputCols"), self._value("outputType")
        how = {name: self._value(name) for name in ("route", "engine")}
        how["skip"] = invalid == "skip"
        if not self.isSet("topK"):
            return transform(dataset, module, source, output, output_type=kind, **how)
        if kind or not isinstance(output, str):
            raise ConfigError("topK gives one column of structs, so drop outputCols and outputType")
        return add_top_classes(dataset, module, source, output, self._value("topK"), **how)


class BatchNormEstimator(_ColumnParams, ModuleEstimator, Estimator[ModuleTransformer]):
    """Gives a `ModuleTransformer` whose BatchNorm layers hold the statistics of the whole table."""

    __module__ = "sparknorm.ml"

    ddof = param("ddof", checks.integer(0), "the variance divides by the count minus this", 1)

    def _fit(self, dataset: DataFrame) -> ModuleTransformer:
        self._check_dataset(dataset)
        model = self._with_own_params(ModuleTransformer())
        if not unsized_layers(self._module()):
            model.setModule(self._module()).transform(dataset)  # Schema errors come before any job.
        fitted = fit_statistics(
            self._module(),
            dataset,
            self._input_columns("inputCol", "inputCols"),
            ddof=self._value("ddof"),
            input_shape=self._value("inputShape"),
            image=self._value("image"),
            handle_invalid=self._value("handleInvalid"),
            route=self._value("route"),
        )
        return model.setModule(fitted)
