"""Scaling columns by statistics that can be updated, undone and compared with new rows."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import pandas as pd
from pyspark import ml
from pyspark.ml import Estimator
from pyspark.ml.linalg import DenseVector
from pyspark.sql import DataFrame, SparkSession

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.drift import BIN_COLUMNS
from sparknorm.frames.inputs import Inputs
from sparknorm.frames.outputs import OUTPUT_TYPE, VECTOR
from sparknorm.internal import internal
from sparknorm.ml.params import NAME, NAMES, KeywordParams, param
from sparknorm.ml.persistence import StoredStage
from sparknorm.ml.to_parquet import ToParquet
from sparknorm.models.model import Model
from sparknorm.models.params import task_of_params
from sparknorm.models.tasks import FeatureExtraction
from sparknorm.nn.norms.column_scaler import UNSEEN, ColumnScaler
from sparknorm.spark import internals
from sparknorm.spark.columns.groups import key_kind
from sparknorm.spark.columns.sources import Source, is_number, type_of
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring.routes import ROUTE
from sparknorm.spark.statistics import scaler_reports, scaling
from sparknorm.spark.statistics.scaler_state import ScalerState, fit_scaler
from sparknorm.spark.statistics.summaries import ScalerRows, rows_of, width_of
from sparknorm.summaries.summary import IMPUTATIONS, METHODS

_GROUPS_FOLDER = "groups"
_BATCH_ID = checks.optional(checks.integer(0))


class _ScalerParams(KeywordParams):
    inputCol = param("inputCol", NAME, "a scalar, array or Vector column")
    inputCols = param("inputCols", NAMES, "scalar columns")
    outputCol = param(
        "outputCol", NAME, "the column to add: a double for one scalar, else a tensor", "output"
    )
    outputCols = param(
        "outputCols", NAMES, "one double column for each value; these may replace inputs"
    )
    outputType = param(
        "outputType",
        OUTPUT_TYPE,
        "vector, array, array<float> or array<double>; by default Vector for Vector, else array",
    )
    method = param(
        "method",
        checks.one_of(*METHODS),
        "standard (mean and deviation), minmax (0 to 1) or robust (median and interquartile range)",
        "standard",
    )
    groupCols = param("groupCols", NAMES, "columns whose values name groups, each scaled by itself")
    impute = param(
        "impute", checks.one_of(*IMPUTATIONS), "fill null and NaN with the mean or the median"
    )
    ddof = param("ddof", checks.integer(0), "the variance divides by the count minus this", 1)
    handleUnseen = param(
        "handleUnseen",
        UNSEEN,
        "for a group that was not fitted: the global statistics, or an error",
        "global",
    )
    route = param(
        "route",
        ROUTE,
        "how rows reach Python where they must, as for ModuleTransformer",
        "auto",
    )

    def _inputs(self) -> list[str]:
        names = self._one_of("inputCol", "inputCols")
        return [names] if isinstance(names, str) else list(names)

    def _output(self, is_scalar: bool) -> str | list[str]:
        """The name of a tensor column, or a list of scalar ones."""
        names = self._one_of("outputCol", "outputCols")
        if not isinstance(names, str):
            return list(names)
        is_single = is_scalar and self.isSet("inputCol") and not self.isSet("outputType")
        return [names] if is_single else names

    def _source(self, df: DataFrame, action: str, width: int | None) -> Source:
        """The input of a pass that takes statistics."""
        if checked_dataframe(df, f"{type(self).__name__}.{action}").isStreaming:
            raise DataError(f"{action} needs a DataFrame with an end; use foreachBatch on a stream")
        return scaling.source_of(df, self._inputs(), width)

    def _rows(self, df: DataFrame, source: Source, scaler: ColumnScaler) -> ScalerRows:
        return rows_of(df, source, scaler, self._value("route"))

    def _column_types(self, df: DataFrame) -> dict[str, str]:
        names = [*self._inputs(), *(self._value("groupCols") or ())]
        return {name: type_of(df, name).simpleString() for name in names}


class ScalerModel(_ScalerParams, StoredStage, ToParquet, ml.Model):
    """Scales columns by the statistics that a `Scaler` fitted. It starts no job, and takes streams.

    The method, the groups, the imputation and `ddof` are those of the fit.
    """

    __module__ = "sparknorm.ml"  # Saved pipelines hold this path.

    _fitted: ScalerState | None = None
    _last_batch: int | None = None
    _last_digest: str | None = None

    @classmethod
    def fromModule(cls, module: Module, **params: Any) -> Self:
        """The model of a `module` that another one gave, as `sparknorm fit` saves it."""
        if not isinstance(module, ColumnScaler):
            raise ConfigError(f"expected the module of a ScalerModel, got {module!r:.80}")
        if module.keys is None or len(module.summaries()) <= len(module.keys):
            raise ConfigError("this module lacks the counts of its groups; use ScalerModel.load")
        single = len(module.columns) == 1
        own = {
            "inputCol" if single else "inputCols": module.columns[0] if single else module.columns,
            "handleUnseen": module.handle_unseen,
        }
        model = cls(**own | _fixed_params(module) | params)
        model._fitted = ScalerState(module)
        return model

    @property
    def _state(self) -> ScalerState:
        if self._fitted is None:
            raise ConfigError("ScalerModel: this model was not fitted; call Scaler.fit")
        for name, value in _fixed_params(self._fitted.scaler).items():
            if (self._value(name) or None) != (value or None):
                raise ConfigError(f"ScalerModel: {name} was {value!r} in the fit; fit again")
        return self._fitted

    @property
    def module(self) -> ColumnScaler:
        """The scaler without Spark. Its `predict` takes a pandas frame."""
        return self._with_params(self._state.module)

    @property
    def model(self) -> Model:
        """The scaler with the names of its columns, which predicts without Spark."""
        module = self.module
        return Model(
            module, task_of_params(FeatureExtraction, self._stated()), Inputs(module.columns)
        )

    def toModule(self) -> ColumnScaler:
        """`module` with the counts and sums of every group, for `fromModule` or for one file."""
        return self._with_params(self._state.self_contained())

    def _with_params(self, module: ColumnScaler) -> ColumnScaler:
        """A param may have changed since the fit."""
        inputs, unseen = tuple(self._inputs()), self._value("handleUnseen")
        if (module.columns, module.handle_unseen) != (inputs, unseen):
            module = module.clone()
            if len(inputs) == len(module.columns):
                renamed = {
                    new: module.types[old] for new, old in zip(inputs, module.columns, strict=True)
                }
                module.types = {name: module.types[name] for name in module.group_columns} | renamed
            module.columns, module.handle_unseen = inputs, unseen
        return module

    @property
    def lastBatchId(self) -> int | None:
        """The last `batchId` that `update` has counted."""
        return self._last_batch

    @property
    @internal
    def lastBatchDigest(self) -> str | None:
        """A hash of that batch's counts and sums, by which `update` knows it again."""
        return self._last_digest

    def withLastBatchId(self, batchId: int | None, digest: str | None = None) -> Self:
        """A copy that takes the rows that were last added for this batch, or with None for none.

        Call it after a fit on a stream's first batch, and with None before a new stream.
        `digest` is the one that was saved with the id.
        """
        copy = self.copy()
        copy._last_batch = checks.checked("ScalerModel", "batchId", _BATCH_ID, batchId)
        copy._last_digest = digest or self._state.digest
        return copy

    @property
    def statistics(self) -> DataFrame:
        """The group columns, then column, count, nulls, mean, variance, min and max."""
        return scaler_reports.statistics_of(SparkSession.active(), self._state)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        checked_dataframe(dataset, "ScalerModel.transform")
        is_scalar = is_number(type_of(dataset, self._inputs()[0]))
        return self._scaled(
            dataset, self._inputs(), self._output(is_scalar), self._value("outputType")
        )

    def inverse(self, df: DataFrame) -> DataFrame:
        """Read the output columns, and write the input columns in their original units."""
        checked_dataframe(df, "ScalerModel.inverse")
        scaler, inputs = self._state.scaler, self._inputs()
        output = self._output(scaler.takes_scalars)
        scaled = [output] if isinstance(output, str) else output
        if scaler.takes_scalars:
            return self._scaled(df, scaled, inputs, None, inverse=True)
        kind = scaler.types[scaler.columns[0]]
        kind = kind if kind in (VECTOR, "array<float>") else "array<double>"
        return self._scaled(df, scaled, inputs[0], kind, inverse=True)

    def _scaled(
        self,
        df: DataFrame,
        inputs: list[str],
        output: str | list[str],
        output_type: str | None,
        *,
        inverse: bool = False,
    ) -> DataFrame:
        return scaling.scale(
            df,
            self._state,
            inputs,
            output,
            output_type=output_type,
            unseen=self._value("handleUnseen"),
            route=self._value("route"),
            inverse=inverse,
        )

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """`transform` for a pandas frame, with the same bits."""
        scored, output = self.model.predict(frame), self._output(self.module.takes_scalars)
        kind = self._value("outputType") or self.module.types.get(self.module.columns[0])
        if isinstance(output, str) and kind == VECTOR:
            scored[output] = scored[output].map(DenseVector, na_action="ignore")
        return scored

    def update(self, df: DataFrame, batchId: int | None = None) -> ScalerModel:
        """A new model for the rows seen so far and those of `df`, as one fit on all would give.

        With the `batchId` that `foreachBatch` gives, a batch that is replayed counts once. An
        earlier id, or the last one with other rows, is an error: the stream has a new checkpoint.
        """
        state, last = self._state, self._last_batch
        checks.checked("update", "batchId", _BATCH_ID, batchId)
        source = self._source(df, "update", None)
        scaler, found = state.scaler.without_groups(), self._column_types(df)
        if tuple(self._inputs()) != scaler.columns:
            raise SchemaError(
                f"the input columns are {', '.join(self._inputs())}, but the scaler was fitted on "
                f"{', '.join(scaler.columns)}"
            )
        for name, kind in scaler.types.items():
            if found[name] != kind:
                raise SchemaError(
                    f"column {name!r} has the type {found[name]}, but the scaler was fitted on "
                    f"{kind}; cast it, or fit a new scaler"
                )
        if batchId is not None and last is not None and batchId < last:
            raise _restarted(f"batch {batchId} comes after batch {last}")
        is_repeated = batchId is not None and batchId == last
        updated = self.copy()
        if is_repeated and self._last_digest is None:  # It was saved without one.
            return updated
        fitted = fit_scaler(self._rows(df, source, scaler), scaler, state)
        if not is_repeated:
            updated._fitted = fitted
        elif fitted.digest != self._last_digest:
            raise _restarted(f"batch {batchId} has other rows than the one counted under that id")
        return updated if batchId is None else updated.withLastBatchId(batchId, fitted.digest)

    def drift(self, df: DataFrame, bins: bool = False) -> DataFrame:
        """How the rows of `df` differ from those fitted, with a row for each group and column.

        The columns are the group columns, column, count, mean_shift (in fitted deviations),
        deviation_ratio, null_share, fitted_null_share, psi (the population stability index over
        the fitted deciles) and unseen_share. With `bins`, the p-values of psi and of the
        shift follow, and then the histograms.
        """
        state = self._state
        source = self._source(df, "drift", state.scaler.width)
        report = scaler_reports.drift_of(self._rows(df, source, state.scaler), state)
        return report if bins else report.drop(*BIN_COLUMNS)

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        self._fitted = state = self._state.detached()  # Its files may be about to be replaced.
        sizes = {"table_groups": state.table_groups, "table_bytes": state.table_bytes}
        batch = {"last_batch": self._last_batch, "last_digest": self._last_digest}
        return self.module, batch | sizes

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        assert isinstance(module, ColumnScaler)
        self._fitted = ScalerState(module, None, extras["table_groups"], extras["table_bytes"])
        self._last_batch = extras["last_batch"]
        self._last_digest = extras.get("last_digest")

    def _write_tables(self, path: str) -> None:
        if (table := self._state.table) is not None:
            table.write.parquet(f"{path}/{_GROUPS_FOLDER}")

    def _read_tables(self, spark: SparkSession, path: str) -> None:
        if self._state.table_groups:
            self._fitted = self._state.with_saved_groups(spark, f"{path}/{_GROUPS_FOLDER}")


def _restarted(cause: str) -> DataError:
    return DataError(
        f"{cause}, as if a stream had started again with a new checkpoint. If its rows are new to "
        "the scaler, start from model.withLastBatchId(None), or give them higher ids"
    )


def _fixed_params(module: ColumnScaler) -> dict[str, Any]:
    return module.recipe._asdict() | {"groupCols": list(module.group_columns) or None}


class Scaler(_ScalerParams, StoredStage, Estimator[ScalerModel]):
    """Fits a `ScalerModel` in one pass. Null and NaN are gaps, counted column by column.

    The statistics have the same bits however the rows are ordered and split. With `ddof=0` the
    three methods are scikit-learn's StandardScaler, MinMaxScaler and RobustScaler.
    """

    __module__ = "sparknorm.ml"

    def _fit(self, dataset: DataFrame) -> ScalerModel:
        source, groups = self._source(dataset, "fit", None), self._value("groupCols") or ()
        kinds = tuple(key_kind(dataset, name) for name in groups)
        output = self._output(source.is_scalar)
        scaling.check_outputs(dataset, source, output, groups)  # Before any job.
        width = width_of(dataset, source)
        scaler = ColumnScaler(
            np.ones((1, 3, width)),
            method=self._value("method"),
            impute=self._value("impute"),
            ddof=self._value("ddof"),
            handle_unseen=self._value("handleUnseen"),
            columns=tuple(self._inputs()),
            group_columns=tuple(groups),
            key_kinds=kinds,
            types=self._column_types(dataset),
        )
        model = self._copyValues(ScalerModel())
        internals.set_uid(model, self.uid)
        model._fitted = fit_scaler(self._rows(dataset, source, scaler), scaler)
        return model

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return None, {}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        """An estimator has nothing but its params."""
