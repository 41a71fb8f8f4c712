"""The rows of a pandas or Arrow frame, for a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.arrow_tables import arrays_named, as_table, column_names
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.type_inference import in_form_for
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.columns import InputColumns, with_columns
from sparknorm.frames.inputs import column_spec, float_type_of, joint_spec
from sparknorm.frames.outputs import VECTOR, Output, column_type
from sparknorm.frames.reader import Tile, is_list, is_vector
from sparknorm.frames.scorer import Scorer, chosen_engine, column_per_tensor
from sparknorm.frames.typed_readers import reader_for
from sparknorm.models.features import ASSEMBLED, Roles
from sparknorm.models.tasks import SCRATCH
from sparknorm.nn.layers.sparse_linear import WIDEST_DENSE, first_linear
from sparknorm.nn.tables.codings import Binned
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.nn.tables.profile import Profile, Treatment, profiles_of
from sparknorm.optim.data.row_hash import Files
from sparknorm.optim.data.shard import Rows
from sparknorm.optim.fitting.labels import Label
from sparknorm.optim.fitting.loop import ProgressCallback, TargetError
from sparknorm.optim.fitting.planner import FitPlan, Trained
from sparknorm.optim.fitting.threads import train_on_threads
from sparknorm.optim.fitting.trunk import Split


@dataclass(frozen=True)
class FrameRows:
    """A `TableSource` that reads each column as a Spark worker would. Its workers are threads."""

    frame: pd.DataFrame | pa.Table
    roles: Roles
    workers: int = 1
    engine: str | None = None
    on_progress: ProgressCallback | None = None
    # What a trunk made of the features, which the fit then reads in their place.
    computed: InputColumns | None = None

    @property
    def label(self) -> str:
        return self.roles.task.label_col

    @property
    def is_strict(self) -> bool:
        return self.roles.inputs.handle_invalid == "error"

    @property
    def has_validation_marks(self) -> bool:
        return self.roles.validation is not None

    def _column(self, name: str) -> pa.Array:
        return arrays_named(self.frame, [name])[0]

    @cached_property
    def _labels(self) -> pa.Array:
        labels = self._column(self.label)
        if labels.type in (pa.string(), pa.large_string()):  # Blank text is no label.
            labels = pc.if_else(pc.equal(pc.utf8_trim(labels, " "), ""), None, labels)
        return labels

    @cached_property
    def _marks(self) -> Array:
        name = self.roles.validation
        if name is None:
            return np.zeros(len(self.frame), bool)
        marks = self._column(name)
        if not pa.types.is_boolean(marks.type):
            raise SchemaError(
                f"column {name!r} marks validation rows, so it must be boolean, not {marks.type}"
            )
        return np.asarray(marks.fill_null(False).to_numpy(zero_copy_only=False))

    def has_text_labels(self) -> bool:
        return "string" in str(self._labels.type) and not pa.types.is_nested(self._labels.type)

    def prediction_type(self) -> str:
        kind = self._labels.type
        return VECTOR if is_vector(kind) else "array<double>" if is_list(kind) else "double"

    def time_zones(self, net: nn.Module) -> Mapping[str, str] | None:
        encoder = encoder_of(net)
        codings = encoder.codings if encoder else ()
        dated = [c.column for c in codings if isinstance(c, Binned) and c.reading == "time"]
        kinds = {name: self._column(name).type for name in dated}
        times = {name: kind for name, kind in kinds.items() if pa.types.is_timestamp(kind)}
        return {name: "UTC" for name, kind in times.items() if kind.tz} if times else None

    def marked_after(self, coder: nn.Module, least: int) -> Self:
        codes = InputColumns.of(
            self.frame, coder, replace(self.roles.inputs, columns=None), np.float64
        )
        output = Output("codes", "array<double>")
        scored = codes.scored(Scorer(coder, codes.spec, [output], column_per_tensor, "auto"))
        marks = {SCRATCH: pc.greater(pc.list_element(scored[output.name], 0), least)}
        frame = with_columns(self.frame, marks, None)
        return replace(self, frame=frame, roles=replace(self.roles, validation=SCRATCH))

    def label_counts(self, most: int) -> list[tuple[Label | float | None, int]]:
        kind = self._labels.type
        if pa.types.is_nested(kind) or pa.types.is_temporal(kind) or "binary" in str(kind):
            raise SchemaError(
                f"column {self.label!r} has the type {kind}; a class label is text, a whole number "
                "or a boolean"
            )
        found = pc.value_counts(self._labels)[:most]
        return list(zip(*(part.to_pylist() for part in found.flatten()), strict=True))

    def label_profile(self) -> Profile:
        self._doubles(self.label)  # This refuses text, which a profile would try to parse.
        return profiles_of(self.frame, ~self._marks, {self.label: "scaled"}, 1)[self.label]

    def feature_names(self, encoder: nn.TableEncoder) -> list[str]:
        self.has_text_labels()  # A label that is misspelt is named before anything else.
        names = column_names(self.frame)
        return self.roles.features(
            names, ASSEMBLED in names and is_vector(self._column(ASSEMBLED).type)
        )

    def profiles(self, treatments: Mapping[str, Treatment], most_keys: int) -> dict[str, Profile]:
        has_label = ~self._labels.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return profiles_of(self.frame, has_label & ~self._marks, treatments, most_keys)

    def _features(self, net: nn.Module) -> InputColumns:
        if self.computed is not None:
            return self.computed
        return InputColumns.of(self.frame, net, self.roles.inputs, float_type_of(net))

    def input_types(self, net: nn.Module, *, exact: bool = False) -> Value:
        features = self._features(net)
        types = features.types()
        is_wide = (
            types.shape and types.shape[0] > WIDEST_DENSE if not features.spec.parts else False
        )
        if is_wide and is_vector(features.table[0].type) and first_linear(net) is not None:
            raise ConfigError(
                f"{features.spec.label} has Vectors of over {WIDEST_DENSE:,} values, which only "
                "Spark keeps sparse for a Linear; fit there, or begin the net with a TableEncoder"
            )
        return types

    def through(self, split: Split) -> Self:
        invalid = self.roles.inputs.handle_invalid
        features = self._features(split.whole)
        floats = "array<float>" if features.spec.dtype is np.float32 else "array<double>"
        outputs = [
            Output(f"{features.spec.names[0]}[{i}]", column_type(kind, floats))
            for i, kind in enumerate(split.types)
        ]
        scorer = Scorer(
            split.trunk, features.spec, outputs, column_per_tensor, chosen_engine(self.engine)
        )
        specs = [
            column_spec([output.name], None, None, invalid, features.spec.dtype, kind)
            for output, kind in zip(outputs, split.types, strict=True)
        ]
        spec = joint_spec(specs, features.spec.dtype) if len(specs) > 1 else specs[0]
        return replace(self, computed=InputColumns(pa.table(features.scored(scorer)), spec))

    def train(self, plan: FitPlan) -> Trained:
        features, target = self._features(plan.net), plan.target
        x, has_features = _whole(features)
        labels, has_label = self._label_values(plan)
        weights, has_weight = self._weights()
        valid = has_features & has_label & has_weight
        if not valid.any():
            raise DataError(f"{features.spec.label} has no valid rows to train on")
        labels, parts = (
            labels[valid[has_label]],
            [part[valid[has_features]] for part in arrays_in(x)],
        )
        rows = Rows(
            in_form_for(plan.net, parts),
            target.values(labels).reshape(len(labels), *labels.shape[1:] or [1]),
            target.weights(labels.reshape(len(labels), -1)[:, 0], weights[valid[has_weight]]),
        )
        files = [
            Files(features.table[part.names[0]].filter(pa.array(valid)).to_pylist())
            if part.image
            else None
            for part in features.spec.parts or [features.spec]
        ]
        try:
            return train_on_threads(
                plan, rows, self._marks[valid], self.workers, self.on_progress, files
            )
        except TargetError as error:
            raise DataError(f"column {self.label!r}: {error}") from None

    def _label_values(self, plan: FitPlan) -> Tile:
        if plan.target.classes is None:
            return self._doubles(self.label)
        present = ~self._labels.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return Tile(np.array(self._labels.filter(pa.array(present)).to_pylist(), object), present)

    def _weights(self) -> Tile:
        name = self.roles.weight
        if name is None:
            return Tile(np.ones(len(self.frame)), np.ones(len(self.frame), bool))
        weights, valid = self._doubles(name)
        if pa.types.is_nested(self._column(name).type):
            raise SchemaError(f"column {name!r} must hold one number a row, as a weight")
        if (weights < 0).any():
            raise DataError(f"column {name!r} holds a negative weight")
        return Tile(weights.reshape(-1), valid)

    def _doubles(self, name: str) -> Tile:
        spec = column_spec([name], None, None, self.roles.inputs.handle_invalid, np.float64)
        return _whole(InputColumns(as_table(self.frame, [name]), spec))


def _whole(columns: InputColumns) -> Tile:
    """All rows as one tile."""
    tiles = list(reader_for(columns.spec, from_pandas=True).stream(columns.batches()))
    valid = np.concatenate([np.empty(0, bool), *(tile.valid for tile in tiles)])
    by_input = zip(*(arrays_in(tile.x) for tile in tiles if tile.valid.any()), strict=True)
    parts = tuple(map(np.concatenate, by_input)) or (np.empty(0),)
    return Tile(parts if columns.spec.parts else parts[0], valid)
