"""A picture of a fit's history."""

from sparknorm.models.evaluation.drawing import rendered
from sparknorm.optim.fitting.settings import History

_PANELS = {
    "loss": ("loss", "validation_loss"),
    "accuracy": ("validation_accuracy",),
    "rows per second": ("rows_per_second",),
}


def plot_curves(history: History) -> bytes:
    """As a PNG."""
    from matplotlib.figure import Figure

    panels = {title: keys for title, keys in _PANELS.items() if keys[0] in history[0]}
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    epochs = [record["epoch"] for record in history]
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, title=title, xlabel="epoch")
        for key in filter(history[0].__contains__, keys):
            label = "validation" if key.startswith("validation") else "training"
            axes.plot(epochs, [record[key] for record in history], marker=".", label=label)
        axes.locator_params(axis="x", integer=True)
        axes.legend()
    return rendered(figure)
