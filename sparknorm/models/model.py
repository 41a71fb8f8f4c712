"""A net, with the columns that it reads and the meaning of what it gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from sparknorm.arrow_tables import as_table
from sparknorm.core import tree
from sparknorm.core.module import Module
from sparknorm.core.tensor_file import model_bytes
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError
from sparknorm.files import PathLike, write_atomically
from sparknorm.frames.columns import Frame, check_frame, in_time_zones
from sparknorm.frames.drift import drift_report
from sparknorm.frames.inputs import Inputs
from sparknorm.internal import internal
from sparknorm.models import prediction, stored
from sparknorm.models.evaluation.passes import Evaluation
from sparknorm.models.evaluation.report import Report
from sparknorm.models.explanation.importance import FrameImportance
from sparknorm.models.explanation.reasons import explained
from sparknorm.models.serving.server import predicted_one
from sparknorm.models.summary import summary_of
from sparknorm.models.tasks import Classification, FeatureExtraction, Task
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.fitting.labels import Label
from sparknorm.optim.fitting.settings import History


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained net, with the columns that it reads and what it predicts. It needs no Spark.

    Get one from `sparknorm.fit`, from `Model.load`, or as the `model` of a fitted Spark stage.

    Args:
        module: The net.
        task: What the net's numbers mean: the label, the loss, any threshold, and the names of
            the columns that `predict` adds.
        inputs: The columns that the net reads, and what an invalid row gives.
        history: A dict for each epoch of the training, with keys such as `loss`.
    """

    module: Module
    task: Task = field(default_factory=FeatureExtraction)
    inputs: Inputs = field(default_factory=Inputs)
    history: History = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.module, Module):
            raise ConfigError(f"expected a sparknorm module, got {self.module!r:.80}")
        if table_columns(self.module) is not None:  # Such a net knows its own columns.
            own = dataclasses.replace(self.inputs, columns=None, shape=None)
            object.__setattr__(self, "inputs", own)

    @property
    def labels(self) -> list[Label] | None:
        """The classes, in the order in which predictions count. None for a net without names."""
        names = class_names_of(self.module)
        return None if names is None else list(names)

    @property
    def threshold(self) -> float | None:
        """For two classes: the probability above which the second is predicted, if one was set."""
        return self.task.threshold if isinstance(self.task, Classification) else None

    def with_threshold(self, threshold: float | None) -> Model:
        """A model with the same net and another threshold."""
        if not isinstance(self.task, Classification):
            raise ConfigError("only a classifier takes a threshold")
        return dataclasses.replace(self, task=dataclasses.replace(self.task, threshold=threshold))

    def predict(self, frame: Frame) -> Frame:
        """A pandas frame or an Arrow table, with the columns that `transform` adds on Spark.

        The numbers are the same to the last bit. A Vector comes as an array.
        """
        check_frame(frame, "Model.predict", "as_stage(model).transform")
        return prediction.predicted(self.module, self.task, self.inputs, frame)

    def predict_one(self, row: Mapping[str, object]) -> dict[str, object]:
        """What `predict` adds for one row, as plain Python values, with the same bits.

        It is made for a service: quick for a model of a raw table, and safe in several threads.
        Where `predict` would skip an invalid row, every value is None.
        """
        return predicted_one(self, row)

    def evaluate(self, rows: pd.DataFrame | pa.Table) -> Report:
        """A report of how well the model predicts the label of `rows`, with metrics and plots.

        Rows without a label are left out. Each of the others counts once.
        """
        check_frame(rows, "Model.evaluate", "as_stage(model).evaluate")
        return Evaluation(self.module, self.task, self.inputs).of_frame(rows)

    def explain(self, rows: Frame, top_k: int = 3) -> Frame:
        """For a model of a raw table: what `predict` gives, and why.

        `contributions` maps each column to its Shapley value. Those add up with `base` to the
        prediction, or to the log-odds of the second of two classes, or of the predicted one of
        more. `reasons` has the `column` and `contribution` of the `top_k` that are largest in size.
        """
        check_frame(rows, "Model.explain", "as_stage(model).explain")
        return explained(self.module, self.task, self.inputs, rows, top_k)

    def importance(self, rows: pd.DataFrame | pa.Table) -> pd.DataFrame:
        """Each `column` with the mean size of its contributions as `importance`, highest first.

        It needs no label. Of more than 1,024 rows, so many are chosen by their content.
        """
        check_frame(rows, "Model.importance", "as_stage(model).importance")
        return FrameImportance(self.module, self.task, self.inputs, rows).frame()

    def update(self, rows: pd.DataFrame | pa.Table, **options: Any) -> Model:
        """For a model of a raw table: a new model that has also learned these labelled rows.

        It needs none of the earlier rows, and weighs the new ones by their share of all. New
        categories and words get weights of their own. The options are those of `sparknorm.fit`.
        """
        from sparknorm.models.fitting import update

        check_frame(rows, "Model.update", "as_stage(model).update")
        return update(self, rows, options.pop("on_progress", None), options)

    def drift(self, rows: pd.DataFrame | pa.Table, bins: bool = False) -> pd.DataFrame:
        """For a model of a raw table: how each column of `rows` differs from the training rows.

        The report has the columns of `ScalerModel.drift`. With `bins`, the histograms follow.
        """
        check_frame(rows, "Model.drift", "as_stage(model).drift")
        table = as_table(rows, table_columns(self.module) or ())
        return drift_report(
            self.module, in_time_zones(table, self.inputs.time_zones or {}), bins=bins
        )

    def fingerprint(self) -> str:
        """A SHA-256 of the net, of the columns that it reads, and of how its output is decoded."""
        inputs = dataclasses.replace(self.inputs, time_zones=None).to_json()
        parts = {"module": self.module.fingerprint(), "task": self.task.meaning(), "inputs": inputs}
        return tree.digest(tree.canonical(parts), {})

    def summary(self) -> str:
        """The label, what became of each column, the layers and the training, as text."""
        return summary_of(self.module, self.task, self.history)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, to a path or a URI."""
        write_atomically(path, self.to_bytes())

    @internal
    def to_bytes(self, **notes: object) -> bytes:
        """The content of the model's file. `notes` are further entries of its header."""
        return model_bytes(
            self.module, **stored.header(self.task, self.inputs, self.history), **notes
        )

    @classmethod
    def load(cls, path: PathLike) -> Model:
        """Open the file of a model or a module, a saved Spark stage, or an MLflow model's folder.

        It needs no Spark, and runs no code from the file, so import any layer classes of your own
        first. The folder of a pipeline or a tuned model will do if it begins with our only stage.
        """
        return cls(*stored.parts_at(path))

    def __repr__(self) -> str:
        return f"<Model {self.fingerprint()[:12]}: {self.summary().splitlines()[0]}>"
