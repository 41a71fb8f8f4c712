"""The rows of a DataFrame, for a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import nn
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import SchemaError
from sparknorm.frames.inputs import column_spec, float_type_of
from sparknorm.frames.outputs import Output, column_type
from sparknorm.frames.scorer import column_per_tensor
from sparknorm.models.features import ASSEMBLED, Roles
from sparknorm.models.tasks import Classification
from sparknorm.nn.layers.sparse_linear import taking_rows
from sparknorm.nn.tables.profile import Profile, Treatment
from sparknorm.optim.data.inputs import trial_net
from sparknorm.optim.fitting.checkpoint import or_as_stored
from sparknorm.optim.fitting.labels import Label, Target
from sparknorm.optim.fitting.loop import ProgressCallback
from sparknorm.optim.fitting.planner import FitPlan, Trained
from sparknorm.optim.fitting.recipe import TargetScale
from sparknorm.optim.fitting.settings import Resources
from sparknorm.optim.fitting.trunk import Split
from sparknorm.spark.columns import labels
from sparknorm.spark.columns.inputs import source_for, types_of_first_row
from sparknorm.spark.columns.sources import Source, element_of, find, quoted, scratch_name, type_of
from sparknorm.spark.columns.sparse_vectors import kept_sparse, sized_if_wide
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.internals import setting
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.scoring.transform import add_columns
from sparknorm.spark.statistics.profiles import profiles_of
from sparknorm.spark.training.driver import FitColumns, train, validation_marks
from sparknorm.spark.training.worker import FitTask


@dataclass(frozen=True)
class SparkRows:
    """A `TableSource` whose summaries and training are Spark jobs.

    Args:
        bookkeeping: Columns that a tuner uses, and that are no features.
        shares_checkpoint_dir: Whether other fits of a tuner use the same checkpoint folder.
        computed: What a trunk made of the features, which the fit then reads in their place.
    """

    df: DataFrame
    roles: Roles
    resources: Resources = field(default_factory=Resources)
    route: str = "auto"
    engine: str | None = None
    on_progress: ProgressCallback | None = None
    bookkeeping: frozenset[str] = frozenset()
    shares_checkpoint_dir: bool = False
    computed: Source | None = None
    _sources: dict[int, tuple[nn.Module, Source]] = field(default_factory=dict, init=False)

    @property
    def label(self) -> str:
        return self.roles.task.label_col

    @property
    def is_strict(self) -> bool:
        return self.roles.inputs.handle_invalid == "error"

    @property
    def has_validation_marks(self) -> bool:
        return self.roles.validation is not None

    def has_text_labels(self) -> bool:
        return isinstance(type_of(self.df, self.label), st.StringType)

    def prediction_type(self) -> str:
        label = self._doubles(self.label)
        return "double" if label.is_scalar else label.output_kind

    def time_zones(self, net: nn.Module) -> Mapping[str, str] | None:
        kinds = {name: type_of(self.df, name) for name in table_columns(net) or ()}
        if all(kind not in (st.TimestampType(), st.TimestampNTZType()) for kind in kinds.values()):
            return None
        zone = setting(self.df.sparkSession, "spark.sql.session.timeZone")
        return {name: zone for name, kind in kinds.items() if kind == st.TimestampType()}

    def marked_after(self, coder: nn.Module, least: int) -> Self:
        source = source_for(coder, self.df, replace(self.roles.inputs, columns=None))
        output = Output(scratch_name(), "array<double>")
        df = add_columns(
            self.df,
            coder,
            source,
            [output],
            column_per_tensor,
            skip=False,
            route=self.route,
            engine=None,
        )
        df = df.withColumn(output.name, sf.col(output.name)[0] > least)
        return replace(self, df=df, roles=replace(self.roles, validation=output.name))

    def label_counts(self, most: int) -> list[tuple[Label | float | None, int]]:
        return labels.label_counts(self.df, self.label, most)

    def label_profile(self) -> Profile:
        self._doubles(self.label)  # This refuses text, which a profile would try to parse.
        return profiles_of(self._unmarked(), {self.label: "scaled"}, most_keys=1)[self.label]

    def _unmarked(self) -> DataFrame:
        return self.df.where(~validation_marks(self.df, self.roles.validation))

    def feature_names(self, encoder: nn.TableEncoder) -> list[str]:
        type_of(self.df, self.label)  # A label that is misspelt is named before anything else.
        fields = [field for field in self.df.schema if field.name.lower() not in self.bookkeeping]
        is_assembled = any(f.name == ASSEMBLED and f.dataType == VectorUDT() for f in fields)
        names = self.roles.features([field.name for field in fields], is_assembled)
        table_source(self.df, list(encoder.treatments_of(names)))  # Refuses a type before any job.
        if self.roles.inputs.columns is not None or is_assembled:
            return names
        indexed = self._indexed_as_label([name for name in names if name not in encoder.treatments])
        return [name for name in names if name not in indexed]

    def _indexed_as_label(self, names: list[str]) -> set[str]:
        """The columns from which a StringIndexer made the label, and which would give it away."""
        notes = self.df.select(find(self.df, self.label)[0]).schema[0].metadata.get("ml_attr", {})
        atomic = [name for name in names if isinstance(type_of(self.df, name), st.AtomicType)]
        if "vals" not in notes or not atomic:
            return set()
        text = labels.by_class(notes["vals"], find(self.df, self.label)[0])
        # The indexer gives a value that it has not seen the last index.
        rows = self.df.where(text != "__unknown")
        tests = [sf.bool_and(quoted(name).cast("string").eqNullSafe(text)) for name in atomic]
        with plain_errors():
            (are_equal,) = rows.select(*tests).collect()
        return {name for name, is_equal in zip(atomic, are_equal, strict=True) if is_equal}

    def profiles(self, treatments: Mapping[str, Treatment], most_keys: int) -> dict[str, Profile]:
        label, kind = find(self.df, self.label)
        has_label = (labels.text_label(label) if self.has_text_labels() else label).isNotNull()
        if isinstance(kind, st.FloatType | st.DoubleType):
            has_label &= ~sf.isnan(label)
        return profiles_of(self._unmarked().where(has_label), treatments, most_keys)

    def _features(self, net: nn.Module) -> Source:
        """Finding a wide table's columns takes many calls to the JVM, so it is done once."""
        if self.computed is not None:
            return self.computed
        if id(net) not in self._sources:
            source = source_for(net, self.df, self.roles.inputs, float_type_of(net))
            trial = trial_net(net, source.input_types)
            if trial is not None:
                source.probe(trial)
            self._sources[id(net)] = net, source
        return self._sources[id(net)][1]

    def input_types(self, net: nn.Module, *, exact: bool = False) -> Value:
        features = self._features(net)
        if exact and any(kind.shape is None for kind in arrays_in(features.input_types)):
            return types_of_first_row(self.df, features)
        return features.input_types

    def through(self, split: Split) -> Self:
        features = self._features(split.whole)
        floats = f"array<{features.number_type}>"
        outputs = [Output(scratch_name(), column_type(kind, floats)) for kind in split.types]
        route = self.route if table_columns(split.whole) else "auto"
        # An invalid row gets nulls here, for which the fit then leaves it out.
        df = add_columns(
            self.df,
            split.trunk,
            features,
            outputs,
            column_per_tensor,
            skip=False,
            route=route,
            engine=None if table_columns(split.whole) else self.engine,
        )
        invalid, dtype = self.roles.inputs.handle_invalid, float_type_of(split.whole)
        parts = [
            Source.of(df, output.name, None, None, invalid, dtype, kind)
            for output, kind in zip(outputs, split.types, strict=True)
        ]
        computed = Source.together(parts, dtype) if len(parts) > 1 else parts[0]
        if len(parts) == 1:  # Messages name the user's columns.
            computed = replace(computed, spec=replace(computed.spec, names=features.spec.names))
        return replace(self, df=df, computed=computed)

    def train(self, plan: FitPlan) -> Trained:
        dense = self._features(plan.net)
        net, sparse = kept_sparse(
            sized_if_wide(plan.net, self.df, dense, plan.settings.seed), dense
        )
        if sparse is dense:
            return self._trained(plan, net, dense)
        trained = or_as_stored(
            lambda: self._trained(plan, net, sparse), lambda: self._trained(plan, plan.net, dense)
        )
        return trained._replace(module=taking_rows(trained.module))

    def _trained(self, plan: FitPlan, net: nn.Module, features: Source) -> Trained:
        task = FitTask(
            net,
            plan.settings,
            plan.chooses_criterion,
            self.shares_checkpoint_dir,
            plan.copies_together,
        )
        target, weight = self._targets(plan.target), self._weights(plan.target)
        columns = FitColumns(features, target, weight, self.roles.validation)
        result, criterion = train(self.df, task, columns, self.resources, self.on_progress)
        return Trained(*result, criterion)

    def _targets(self, target: Target) -> Source:
        """What `Target.values` gives, in SQL."""
        if target.classes is not None:
            return self._computed(
                self.label, labels.label_index(self.df, self.label, target.classes)
            )
        values = self._doubles(self.label)
        if isinstance(self.roles.task, Classification) and not values.is_scalar:
            raise SchemaError(f"{values.spec.label} must hold one class number a row")
        return values if target.scale is None else _at_unit_scale(values, target.scale)

    def _weights(self, target: Target) -> Source | None:
        """What `Target.weights` gives, in SQL."""
        name = self.roles.weight
        weight = None if name is None else self._doubles(name)
        if target.label_weights is None or not (weight is None or weight.is_scalar):
            return weight
        index = labels.label_index(self.df, self.label, list(target.label_weights))
        factor = labels.by_class(list(target.label_weights.values()), index)
        return self._computed(
            name or self.label, factor if weight is None else factor * weight.column()
        )

    def _doubles(self, name: str) -> Source:
        invalid = self.roles.inputs.handle_invalid
        return Source.of(self.df, name, handle_invalid=invalid, dtype=np.float64)

    def _computed(self, name: str, column: Column) -> Source:
        """A column of doubles that messages call `name`."""
        spec = column_spec([name], None, None, self.roles.inputs.handle_invalid, np.float64)
        return Source(spec, (column,), (st.DoubleType(),))


def _at_unit_scale(values: Source, scale: TargetScale) -> Source:
    column, mean, divisor = values.converted()[0], scale.mean.tolist(), scale.divisor.tolist()
    if (tamed := scale.tamed) is not None:
        is_finite = sf.abs(column) < math.inf  # To Spark, NaN is above infinity.
        column = (
            sf.when(is_finite & (column < tamed.wild_below), tamed.lowest)
            .when(is_finite & (column > tamed.wild_above), tamed.highest)
            .otherwise(column)
        )
    if values.is_scalar:
        return replace(
            values, references=((column - mean[0]) / divisor[0],), types=(st.DoubleType(),)
        )
    if values.is_vector:
        column = sf.when(values.columns[0].isNotNull(), vector_to_array(values.columns[0]))
    for _ in range(1, element_of(values.types[0])[1]):
        column = sf.flatten(column)
    column = sf.zip_with(column, labels.constants(mean), lambda y, center: y - center)
    column = sf.zip_with(column, labels.constants(divisor), lambda y, unit: y / unit)
    return replace(values, references=(column,), types=(st.ArrayType(st.DoubleType()),))
