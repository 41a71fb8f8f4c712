"""A model in ONNX: its net, and outputs that are named and typed as the columns of `predict`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.graph import OperationGraph
from sparknorm.core.type_inference import InputTypes, in_form_for, table_columns
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats.onnx import write_encoder  # noqa: F401 (it registers its rule)
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.export import Export
from sparknorm.formats.onnx.terms import Term, side_by_side
from sparknorm.models.model import Model
from sparknorm.models.tasks import SCRATCH, Arrival, Classification, FeatureExtraction, Regression
from sparknorm.nn.criteria import losses, regression
from sparknorm.nn.criteria.classification import criterion_for
from sparknorm.nn.criteria.predictions import Classes, are_named
from sparknorm.optim.fitting.recipe import LABEL_UNITS


class _Doubles(Wire):
    """A wire whose floats are doubles."""


class ModelExport(Export):
    """The writing of a model, or of a net that takes a raw table."""

    def __init__(self, model: Model | nn.Module, input_shape: InputTypes | None) -> None:
        if not isinstance(model, Model | nn.Module):
            raise ConfigError(
                f"expected a net, got a {type(model).__name__}; of a fitted stage export its "
                ".model, and of the result of optim.fit its .module"
            )
        self._model = model if isinstance(model, Model) else Model(model)
        net, inputs = self._model.module, self._model.inputs
        if input_shape is not None and table_columns(net) is not None:
            raise ConfigError(f"{net.label} takes a raw table, whose rows have no input_shape")
        if input_shape is None:
            input_shape = inputs.shape or (inputs.image and inputs.image.shape) or None
        super().__init__(net, input_shape)
        self.graph, self._units = _without_wide_units(self.graph)

    def declare_outputs(self, builder: Builder, results: Value) -> None:
        builder.enter("decoding", [])
        if self._units is not None:
            values = _flat(builder, results).cast(np.float64) * self._units.weight
            values += 0 if self._units.bias is None else self._units.bias
            results = _Doubles(values.name, results.type)
        if any(kind.varies for kind in self.signature.outputs.values()):
            raise FormatError("a model's outputs need a fixed size in ONNX; export its .module")
        types = in_form_for(self.net, self.signature.inputs.values())
        _write_columns(builder, self._model, types, results)


def _without_wide_units(graph: OperationGraph) -> tuple[OperationGraph, nn.Scale | None]:
    """Split off a last Scale in float64, which gives the units of a label that float32 blurs."""
    last = graph.writers.get(graph.outputs) if isinstance(graph.outputs, int) else None
    if last is None or not isinstance(last.module, nn.Scale):
        return graph, None
    if last.module.name != LABEL_UNITS or last.module.weight.dtype != np.float64:
        return graph, None
    others = [op for op in graph.operations if op is not last]
    return replace(graph, operations=others, outputs=last.inputs), last.module


def _write_columns(out: Builder, model: Model, inputs: Value, results: Value) -> None:
    """`inputs` are the types that the net takes, and `results` the wires that it gives."""
    task = model.task
    outputs, head, _ = task.decoding(model.module, Arrival([inputs]))
    # This refuses what `predict` would, and tells the shape of each column.
    samples = head(map_arrays(lambda wire: wire.type.no_rows(), results))
    if isinstance(task, Classification):
        assert isinstance(head, Classes)
        columns = _classes(out, head, results)
        terms = [term for term, wanted in zip(columns, head.wanted, strict=True) if wanted]
    elif isinstance(task, Regression):
        terms = list(_estimates(out, task.criterion or nn.MSE(), results))
    elif isinstance(task, FeatureExtraction) and task.top_k is None:
        terms = [_flat(out, wire) for wire in arrays_in(results)]
        if task.output_cols is not None:
            terms = [terms[0].columns([place]) for place in range(len(outputs))]
    else:
        raise FormatError(f"ONNX cannot express the decoding of {task}; export its .module")
    for output, term, sample in zip(outputs, terms, samples, strict=True):
        shape = (math.prod(sample.shape[1:]),) if output.is_array else ()
        if output.name != SCRATCH:
            _publish(output.name, term.cast(output.dtype), shape)
    if isinstance(task, Classification) and task.predicted_label_col and are_named(model.labels):
        _publish(task.predicted_label_col, _names(terms[-1], model.labels or []), ())


def _publish(name: str, term: Term, row_shape: Shape) -> None:
    shaped = term.along("Reshape", [-1, *row_shape])
    term.out.declare_output(name, shaped.name, term.dtype, (0, *row_shape))


def _flat(out: Builder, wire: Wire) -> Term:
    dtype = np.float64 if isinstance(wire, _Doubles) else wire.type.no_rows().dtype
    return Term(out, wire.name, dtype).rows_of(math.prod(wire.shape[1:]))


def main_criterion(criterion: nn.Criterion, results: Value) -> tuple[nn.Criterion, Wire]:
    """The criterion and the output from which predictions are made."""
    if not isinstance(criterion, nn.MultiCriterion):
        return criterion, arrays_in(results)[0]
    main = criterion.main_name()
    return main_criterion(
        criterion.criteria[main], results[main] if isinstance(results, dict) else results
    )


def _reads_as(criterion: nn.Criterion, method: str, kind: type[nn.Criterion]) -> bool:
    """A subclass reads an output as its parent does, unless it has its own way."""
    names = (method, "main_output")
    return all(getattr(type(criterion), name) is getattr(kind, name) for name in names)


def _refused(criterion: nn.Criterion) -> FormatError:
    name = type(criterion).__name__
    return FormatError(f"ONNX cannot express how {name} reads an output; export model.module")


def _classes(out: Builder, head: Classes, results: Value) -> tuple[Term, Term, Term]:
    """The three results of `Classes`."""
    sample = map_arrays(lambda wire: wire.type.no_rows(), results)
    stated = head.criterion or criterion_for(head.meaning, sample)
    criterion, wire = main_criterion(stated, results)
    scores, width = _flat(out, wire), math.prod(wire.shape[1:])
    raw, shares = scores.cast(np.float64), _probabilities(criterion, scores).cast(np.float64)
    if head.binary_classes is not None:
        is_kept = np.isin(np.arange(max(width, 2)), head.binary_classes)
        shares = (shares + np.finfo(np.float64).tiny) * is_kept
    shares /= shares.along("ReduceSum", [1])
    if isinstance(stated, nn.ProbabilityCrossEntropy) or (
        isinstance(stated, nn.BinaryCrossEntropy) and not stated.from_logits
    ):
        raw = shares
    elif width <= 2:
        raw = (raw.columns([1]) - raw.columns([0]) if width == 2 else raw) * [-1, 1]
    if head.threshold is None:
        return raw, shares, shares.node("ArgMax", gives=np.int64, axis=1)
    both = np.array(head.binary_classes or (0, 1), np.int64)
    is_second = shares.columns(both[1:]).test("Greater", head.threshold)
    return raw, shares, is_second.cast(np.int64).among(both)


def _probabilities(criterion: nn.Criterion, scores: Term) -> Term:
    """They need not add up to 1 yet."""
    if _reads_as(criterion, "probabilities", nn.CrossEntropy):
        return scores.node("Softmax", axis=1)
    if _reads_as(criterion, "probabilities", nn.NegativeLogLikelihood):
        return scores.node("Exp")
    if _reads_as(criterion, "probabilities", nn.ProbabilityCrossEntropy):
        return scores.node("Max", losses.LEAST_PROBABILITY)
    if _reads_as(criterion, "probabilities", nn.BinaryCrossEntropy):
        assert isinstance(criterion, nn.BinaryCrossEntropy)
        positive = scores.node("Sigmoid") if criterion.from_logits else scores
        return side_by_side(positive * -1 + 1, positive)
    raise _refused(criterion)


def _names(chosen: Term, labels: list[str | int | bool]) -> Term:
    """A net may have more outputs than names. Those give "", or -1 among integers."""
    kind = type(labels[0])
    names = np.array([*labels, "" if kind is str else -1], object if kind is str else kind)
    return chosen.node("Min", len(labels)).among(names)


def _estimates(out: Builder, criterion: nn.Criterion, results: Value) -> Iterator[Term]:
    main, wire = main_criterion(criterion, results)
    values = _flat(out, wire)
    if not isinstance(main, nn.Quantiles):
        yield _in_units(main, values)
        return
    values, count = _in_units(main.criterion, values), len(main.levels)
    yield values.columns([0])
    if main is criterion:
        quantiles = values.columns(range(1, 1 + count)).cast(np.float64) + (main.offsets or 0.0)
        if isinstance(main.criterion, nn.Poisson):
            quantiles = quantiles.node("Max", 0)
        # A further row, since TopK of none crashes onnxruntime 1.20.
        longer = quantiles.node("Concat", np.zeros((1, count)), axis=0)
        yield longer.along("TopK", [count], axis=1, largest=0).rows(0, -1)


def _in_units(criterion: nn.Criterion, values: Term) -> Term:
    if _reads_as(criterion, "estimates", nn.Criterion):
        return values
    if _reads_as(criterion, "estimates", nn.Poisson):
        assert isinstance(criterion, nn.Poisson)
        if criterion.from_log:
            return values.node("Min", regression.LARGEST_LOG).node("Exp")
        return values.node("Max", 0)
    raise _refused(criterion)
