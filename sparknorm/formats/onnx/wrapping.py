"""From any ONNX file to a layer that onnxruntime runs."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.signature import FLOAT, TEXT, Meaning
from sparknorm.errors import ConfigError, FormatError, SparknormWarning
from sparknorm.files import AnyPath, PathLike, located
from sparknorm.foreign.onnx_model import OnnxModel, Port
from sparknorm.foreign.sessions import file_name
from sparknorm.formats import guards
from sparknorm.formats.onnx import probing, reader, surgery
from sparknorm.formats.onnx.tensors import external_file

_MEANINGS = {
    "Softmax": Meaning.PROBABILITIES,
    "Sigmoid": Meaning.PROBABILITIES,
    "LogSoftmax": Meaning.LOG_PROBABILITIES,
}


def wrap(
    path: PathLike, *, outputs: Sequence[str] | None = None, example: Value = None
) -> OnnxModel:
    """Any model that onnxruntime runs, as a module for inference that holds the file's content.

    The model is tried on a few rows, together and alone. If a row's result depends on its
    neighbours, it will run row by row, with a warning.

    Args:
        outputs: Names of values to give in place of the model's outputs, also of inner ones.
        example: Two or more rows, as `predict` takes them, to try in place of made-up ones.

    Raises:
        FormatError: For a damaged file, or one that onnxruntime refuses.
    """
    model = reader.read_model(path)
    with guards.reading(path, reader.KIND):
        weights = take_weights(model, path)
        return wrapped(model, weights, outputs, [] if example is None else [example])


def take_weights(model: ModelProto, path: PathLike) -> list[bytes]:
    """The files of weights of the model at `path`, which calls them by `file_name` from now on."""
    numbers: dict[AnyPath, int] = {}
    for tensor in surgery.tensors_in(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                file = external_file(located(path), tensor.name, entry.value)
                entry.value = file_name(numbers.setdefault(file, len(numbers) + 1))
    return [file.read_bytes() for file in numbers]


def wrapped(
    model: ModelProto,
    weights: Sequence[bytes | Array],
    outputs: Sequence[str] | None = None,
    examples: Sequence[Value] = (),
) -> OnnxModel:
    """The layer for a model and its weights. Examples of two lengths tell which sizes are free."""
    names = surgery.class_names_in(model.graph)
    surgery.unzip_maps(model.graph)
    if outputs is not None:
        model = surgery.part_of(model, _known_values(model.graph, outputs))
    graph = model.graph
    batch_size, inputs = _inputs(graph)
    for info in graph.output:
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            raise FormatError(f"the output {info.name!r} is no tensor; choose others as outputs")
    files = [model.SerializeToString(), *weights]
    layer = OnnxModel(
        b"".join(files),  # type: ignore[arg-type]
        tuple(map(len, files)),
        inputs,
        tuple(Port(info.name, "float32", ()) for info in graph.output),  # until they are tried
        batch_size,
    )
    trials = probing.trials(layer, graph, [_as_batch(layer, example) for example in examples])
    layer.outputs = tuple(_output(layer, info, i, trials) for i, info in enumerate(graph.output))
    layer.row_by_row = _must_run_row_by_row(layer, graph, trials)
    if floats := [i for i, port in enumerate(layer.outputs) if port.kind == FLOAT]:
        layer.meaning = _meaning(graph, floats[0], trials).value
        if names and layer.outputs[floats[0]].shape == (len(names),):
            layer.class_names = names
    return layer


def unwrapped(layer: OnnxModel) -> tuple[ModelProto, list[Array]]:
    """What `wrapped` took."""
    edges = pairwise(accumulate(layer.file_sizes, initial=0))
    first, *weights = (layer.files[start:stop] for start, stop in edges)
    return ModelProto.FromString(first.tobytes()), weights


def without_head(layer: OnnxModel) -> OnnxModel | None:
    """The model up to its last fully connected layer, or None if it does not end in one."""
    model, weights = unwrapped(layer)
    scores = [port.name for port in layer.outputs if port.kind == FLOAT]
    features = surgery.head_input(model.graph, scores[0]) if scores else None
    if features is None:
        return None
    trunk = wrapped(model, weights, [features])
    trunk.row_by_row |= layer.row_by_row
    return trunk


def _known_values(graph: GraphProto, names: Sequence[str]) -> Sequence[str]:
    names = checks.checked(
        "wrap", "outputs", checks.sequence(checks.text), [names] if type(names) is str else names
    )
    known = [name for node in reversed(graph.node) for name in node.output]
    for name in set(names).difference(known):
        raise ConfigError(f"the model has no value {name!r}; {checks.suggestion(name, known)}")
    return list(names)


def _declared(info: ValueInfoProto) -> tuple[int | None, ...] | None:
    tensor = info.type.tensor_type
    sizes = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return sizes if tensor.HasField("shape") else None


def _dtype(info: ValueInfoProto) -> str:
    element = info.type.tensor_type.elem_type
    if not element:
        raise FormatError(f"{info.name!r} is no tensor of a declared type")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element))
    if dtype.kind not in "fiubO" or dtype.isbuiltin != 1:
        raise FormatError(f"{info.name!r} has the type {TensorProto.DataType.Name(element)}")
    return dtype.name


def _inputs(graph: GraphProto) -> tuple[int | None, tuple[Port, ...]]:
    """The fixed batch size, if any. An input whose first axis differs from it has no batch axis."""
    infos = surgery.inputs_of(graph)
    if not infos:
        raise FormatError("it has no input")
    shapes = [(None, None) if (shape := _declared(info)) is None else shape for info in infos]
    firsts = [shape[0] for shape in shapes if shape]
    size = None if None in firsts or not firsts else Counter(firsts).most_common(1)[0][0]
    ports = []
    for info, shape in zip(infos, shapes, strict=True):
        is_batch = shape[:1] == (size,)
        ports.append(Port(info.name, _dtype(info), shape[is_batch:], is_batch))
    return size, tuple(ports)


def _as_batch(layer: OnnxModel, example: Value) -> probing.Batch:
    if isinstance(example, dict) and example.keys() == set(layer.input_names):
        example = tuple(example[name] for name in layer.input_names)
    if len(parts := arrays_in(example)) != len(layer.input_names):
        raise ConfigError(f"the example needs the inputs {', '.join(layer.input_names)}")
    arrays = iter(
        replace(kind, shape=None).batch(part)
        for kind, part in zip(layer.input_type, parts, strict=True)
    )
    return [port.to_tensor([next(arrays) for _ in port.names]) for port in layer.inputs]


def _output(
    layer: OnnxModel, info: ValueInfoProto, index: int, trials: Sequence[probing.Trial]
) -> Port:
    """A size is fixed if the file says so, or if the trials vary all that could change it."""
    declared = _declared(info)
    if not trials:
        if declared is None and layer.batch_size is None and not info.type.tensor_type.elem_type:
            raise FormatError(
                f"it fails on made-up rows, so give an example to learn {info.name!r}"
            )
        declared = (layer.batch_size, None) if declared is None else declared
        is_batch = declared[:1] == (layer.batch_size,)
        return Port(info.name, _dtype(info), declared[is_batch:], is_batch)
    seen = [(layer.batch_size or 1, run[index]) for trial in trials for run in trial.alone]
    seen += [(layer.batch_size or t.rows, t.together[index]) for t in trials if t.together]
    if not all(isinstance(tensor, np.ndarray) for _, tensor in seen):
        raise FormatError(f"the output {info.name!r} is no tensor; choose others as outputs")
    is_batch = all(tensor.shape[:1] == (rows,) for rows, tensor in seen)
    if not is_batch:
        seen = [(1, run[index]) for trial in trials for run in trial.alone]
    if len({tensor.ndim for _, tensor in seen}) > 1:
        raise FormatError(f"the output {info.name!r} changes its number of axes")
    first = seen[0][1]
    declared = declared if declared and len(declared) == first.ndim else (None,) * first.ndim
    varied = len(trials) > 1 or not any(None in port.shape for port in layer.inputs)
    shape = [
        sizes[0] if len(set(sizes)) == 1 and ((varied and is_batch) or fixed == sizes[0]) else None
        for fixed, *sizes in zip(declared, *(tensor.shape for _, tensor in seen), strict=True)
    ]
    port = Port(info.name, first.dtype.name, tuple(shape[is_batch:]), is_batch)
    if port.kind == TEXT and None in port.shape:
        raise FormatError(f"the output {info.name!r} is a list of texts; choose others as outputs")
    return port


def _must_run_row_by_row(
    layer: OnnxModel, graph: GraphProto, trials: Sequence[probing.Trial]
) -> bool:
    if layer.batch_size == 1 or not all(port.has_batch_axis for port in layer.inputs):
        return True
    operator = probing.batch_wide_operator(graph)
    compared = [trial for trial in trials if trial.together]
    if unbatched := [port.name for port in layer.outputs if not port.has_batch_axis]:
        problem = f"has no row of {unbatched[0]!r} for each row of a batch"
    elif not trials:
        problem = "fails on made-up rows, so without an example it cannot be checked"
    elif not compared:
        problem = "could not be tried on several rows at once"
    elif probing.is_more_than_rounding(shift := max(map(probing.largest_shift, compared))):
        problem = "mixes the rows of a batch: a row's result changes with its neighbours"
    elif operator and operator.startswith("DynamicQuantize"):
        problem = f"mixes the rows of a batch, as {operator} takes its scale from all of them"
    else:
        # Rounding that depends on the batch breaks the promise too, but nobody needs telling.
        return bool(shift or operator)
    message = f"this model {problem}. It will run row by row, which is slower"
    warnings.warn(message, SparknormWarning, stacklevel=4)
    return True


def _meaning(graph: GraphProto, index: int, trials: Sequence[probing.Trial]) -> Meaning:
    node = surgery.last_step(graph, graph.output[index].name)
    if node is not None and node.op_type in _MEANINGS:
        return _MEANINGS[node.op_type]
    # scikit-learn calls its output "probabilities" even where it holds margins.
    rows = [run[index][:1].ravel() for trial in trials for run in trial.alone]
    if not rows:
        return Meaning.PROBABILITIES if surgery.class_names_in(graph) else Meaning.SCORES
    are_shares = all(len(row) > 1 and row.min() >= 0 and abs(row.sum() - 1) < 1e-4 for row in rows)
    return Meaning.PROBABILITIES if are_shares else Meaning.SCORES
