"""What the reports of classifiers and regressors share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sparknorm.errors import ConfigError
from sparknorm.files import PathLike, located, write_atomically
from sparknorm.internal import internal
from sparknorm.models.evaluation import drawing
from sparknorm.models.evaluation.sums import Sums

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = {
    "accuracy": ("Accuracy", ".2%"),
    "auc": ("AUC", ".4f"),
    "f1": ("F1", ".4f"),
    "log_loss": ("Log loss", ".4f"),
    "calibration_error": ("Calibration error", ".4f"),
    "rmse": ("RMSE", ".6g"),
    "mae": ("MAE", ".6g"),
    "r2": ("R²", ".4f"),
    "coverage": ("Coverage", ".2%"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """How good a model's predictions are. `evaluate` gives one; print it, or read its `metrics`."""

    _sums: Sums
    label: str

    @property
    def rows(self) -> int:
        """How many rows were measured: those with both a label and a prediction."""
        return self._sums.rows

    @property
    def metrics(self) -> dict[str, float | None]:
        """Each metric by name, or None where these rows leave it undefined.

        A classifier has "accuracy", "auc", "f1", "log_loss" and "calibration_error". A regressor
        has "rmse", "mae" and "r2", and with quantiles "coverage".
        """
        raise NotImplementedError

    def best_threshold(
        self, false_positive_cost: float = 1, false_negative_cost: float = 1
    ) -> float:
        """For two classes: the threshold at which the mistakes on these rows cost least."""
        raise ConfigError("a threshold needs a classifier of two classes")

    def plot(self, path: PathLike) -> None:
        """Draw the report as PNG, or by the ending as SVG, PDF or JPEG. It needs matplotlib."""
        write_atomically(path, drawing.rendered(self.figure(), located(path).suffix))

    def figure(self) -> "Figure":
        """What `plot` draws, as a matplotlib figure."""
        raise NotImplementedError

    @internal
    def shown_metrics(self) -> dict[str, str]:
        """The title and the text of each figure."""
        found = {key: value for key, value in self.metrics.items() if value is not None}
        shown = {_SHOWN[key][0]: format(value, _SHOWN[key][1]) for key, value in found.items()}
        return {"Rows": f"{self.rows:,}"} | shown

    @internal
    def remarks(self) -> list[str]:
        """What a reader of the metrics must know about the rows."""
        count = self._sums.left_out
        return (
            [f"rows left out, as they have no label or no prediction: {count:,}"] if count else []
        )

    @internal
    def lines(self) -> list[str]:
        """The report as text, without the remarks."""
        shown = [f"{title}: {text}" for title, text in self.shown_metrics().items()]
        return [*shown, *self._details()]

    def _details(self) -> Sequence[str]:
        return ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._sums.pack() == other._sums.pack()

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), *self.remarks()])
