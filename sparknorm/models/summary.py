"""A fitted model in a few lines, for people."""

from collections.abc import Iterator

from sparknorm import nn
from sparknorm.core.layer import Layer
from sparknorm.core.tracing import trace
from sparknorm.models.tasks import Classification, SupervisedTask, Task
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.optim.fitting.settings import History

_MOST_LISTED = 50
_MOST_CLASSES_LISTED = 10


def summary_of(net: nn.Module, task: Task, history: History) -> str:
    return "\n".join([_task(net, task), *_columns(net), *_layers(net), *_training(history)])


def _task(net: nn.Module, task: Task) -> str:
    if not isinstance(task, SupervisedTask):
        return "Gives the output of its net"
    label, classes = task.label_col, class_names_of(net)
    if isinstance(task, Classification) and task.binary_classes:
        classes = task.binary_classes
    if classes is None:
        return f"Predicts {label!r}"
    listed = ", ".join(map(repr, classes[:_MOST_CLASSES_LISTED]))
    more = ", ..." * (len(classes) > _MOST_CLASSES_LISTED)
    return f"Predicts {label!r}, one of {len(classes):,} classes: {listed}{more}"


def _columns(net: nn.Module) -> Iterator[str]:
    if (encoder := encoder_of(net)) is None:
        return
    found: dict[str, str] = {}
    for coding in encoder.codings:
        nulls = f"; {coding.nulls / coding.rows:.1%} null" if coding.nulls else ""
        found[coding.column] = coding.account() + nulls
    found |= {name: f"left out: {reason}" for name, reason in encoder.left_out.items()}
    yield f"Columns, fitted to {encoder.codings[0].rows:,} rows:"
    shown = list(found.items())[:_MOST_LISTED]
    width = max(len(name) for name, _ in shown)
    yield from (f"  {name:{width}}  {account}" for name, account in shown)
    if len(found) > len(shown):
        yield f"  and {len(found) - len(shown):,} more"


def _layers(net: nn.Module) -> Iterator[str]:
    layers = [op.module for op in trace(net).operations] if not net.takes_several else [net]
    names = list(map(_layer_name, layers))
    count = sum(array.size for array in net.parameters().values())
    more = ", ..." * (len(names) > _MOST_LISTED)
    yield f"Net, with {count:,} parameters: {', '.join(names[:_MOST_LISTED])}{more}"


def _layer_name(layer: Layer) -> str:
    if isinstance(layer, nn.Linear):
        return f"Linear({layer.in_features} to {layer.out_features})"
    if isinstance(layer, nn.EnsembleLinear):
        return f"EnsembleLinear({layer.in_features} to {len(layer.own)} x {layer.out_features})"
    return type(layer).__name__


def _training(history: History) -> Iterator[str]:
    if not history:
        return
    last, seconds = history[-1], sum(record["seconds"] for record in history)
    yield (
        f"Training: {last['epoch']:.0f} epochs, {last['step']:,.0f} steps and {seconds:.1f} s, "
        f"to a loss of {last['loss']:.4g}"
    )
    if "validation_loss" in last:
        best = min(history, key=lambda record: record["validation_loss"])
        line = f"Validation: best in epoch {best['epoch']:.0f}, with a loss of "
        accuracy = best.get("validation_accuracy")
        yield (
            line
            + f"{best['validation_loss']:.4g}"
            + ("" if accuracy is None else f" and an accuracy of {accuracy:.2%}")
        )
