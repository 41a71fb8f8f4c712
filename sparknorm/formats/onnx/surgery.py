"""Reading what an ONNX graph does, and cutting it, without importing it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

_MOVES_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout")
_SQUASHES = ("Softmax", "LogSoftmax", "Sigmoid")


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the branches and loop bodies within it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for each in graphs_in(graph) for node in each.node)


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in [*nodes_in(model.graph), *(n for f in model.functions for n in f.node)]:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def inputs_of(graph: GraphProto) -> list[ValueInfoProto]:
    """Without those that have a stored value, as in old files every weight has."""
    stored = {initializer.name for initializer in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def constants_in(graph: GraphProto) -> dict[str, TensorProto]:
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            found[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def reads_of(node: NodeProto) -> list[str]:
    """Its inputs, and whatever its branches read."""
    inner = (n for a in node.attribute if a.HasField("g") for n in nodes_in(a.g))
    return [name for each in (node, *inner) for name in each.input if name]


def computed_from(
    graph: GraphProto, names: Iterable[str], *, shapes_count: bool = True
) -> set[str]:
    """These values and all that depend on them."""
    found = set(names)
    for node in graph.node:
        if (shapes_count or node.op_type != "Shape") and not found.isdisjoint(reads_of(node)):
            found.update(node.output)
    return found


def last_step(graph: GraphProto, name: str, skipping: Sequence[str] = ()) -> NodeProto | None:
    """The node that computes a value, before any that only move it about."""
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in (*_MOVES_VALUES, *skipping):
                return node
            name = node.input[0]
    return None


def head_input(graph: GraphProto, output: str) -> str | None:
    """What the last fully connected layer reads, if nothing but a softmax or the like follows."""
    data = computed_from(graph, (info.name for info in inputs_of(graph)))
    node = last_step(graph, output, _SQUASHES)
    if node and node.op_type == "Add" and len(terms := data.intersection(node.input)) == 1:
        node = last_step(graph, terms.pop())
    if node and node.op_type in ("Gemm", "MatMul") and data.isdisjoint(node.input[1:]):
        return node.input[0]
    return None


def bottlenecks(graph: GraphProto) -> list[str]:
    """The inner values through which alone everything after them depends on the inputs."""
    data = computed_from(graph, live := {info.name for info in inputs_of(graph)})
    last_read = {name: i for i, node in enumerate(graph.node) for name in reads_of(node)}
    last_read |= {info.name: len(graph.node) for info in graph.output}
    found: list[str] = []
    for index, node in enumerate(graph.node):
        live = {n for n in (*live, *node.output) if n in data and last_read.get(n, 0) > index}
        if len(live) == 1 and live <= set(node.output):
            found += live
    return [name for name in found if last_read[name] < len(graph.node)]


def part_of(
    model: ModelProto, outputs: Sequence[str], inputs: Sequence[ValueInfoProto] | None = None
) -> ModelProto:
    """A model of just what these outputs need, from the model's own inputs or from `inputs`."""
    graph = model.graph
    inputs = inputs_of(graph) if inputs is None else inputs
    needed, given, nodes = set(outputs), {info.name for info in inputs}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(set(node.output) - given):
            nodes.append(node)
            needed.update(reads_of(node))
    known = {info.name: info for info in (*graph.value_info, *graph.output)}
    part = ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    part.functions.extend(model.functions)
    part.graph.name = graph.name
    part.graph.node.extend(reversed(nodes))
    part.graph.input.extend(inputs)
    part.graph.output.extend(known.get(name) or ValueInfoProto(name=name) for name in outputs)
    part.graph.initializer.extend(t for t in graph.initializer if t.name in needed)
    part.graph.sparse_initializer.extend(graph.sparse_initializer)
    return part


def unzip_maps(graph: GraphProto) -> None:
    """scikit-learn's classifiers give a dict of probabilities for each row. Give their tensor."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
            for name in computed_from(graph, node.output):
                for info in (*graph.output, *graph.value_info):
                    if info.name == name:
                        info.CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))


def class_names_in(graph: GraphProto) -> tuple[Any, ...] | None:
    """The classes that scikit-learn's operators name, in the order of their probabilities."""
    for node in reversed(graph.node):
        for key, names in attributes_of(node).items() if node.domain == "ai.onnx.ml" else ():
            if key.startswith("classlabels_") and names:
                return tuple(n.decode() if isinstance(n, bytes) else n for n in names)
    return None
