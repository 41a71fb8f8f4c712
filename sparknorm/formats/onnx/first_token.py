"""Sparing a transformer's last block the tokens that nothing reads.

Classifiers read only the first token. After the last attention every operator treats the tokens
separately, so it can work on that one alone. This saves three quarters of the block's products.
"""

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from sparknorm.formats.onnx import surgery

_BY_VALUE = (
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Erf",
    "Tanh",
    "Pow",
    "Relu",
    "Sigmoid",
    "Gelu",
    "Identity",
)


def drop_unread_tokens(graph: GraphProto) -> None:
    """For a graph of (rows, tokens, width) from PyTorch. The caller has to check the result."""
    data = surgery.computed_from(graph, (info.name for info in surgery.inputs_of(graph)))
    stored = surgery.constants_in(graph)

    def reads_first_token(node: NodeProto) -> bool:
        if node.op_type != "Gather" or surgery.attributes_of(node).get("axis") != 1:
            return False
        place = stored.get(node.input[1])
        return place is not None and not place.dims and numpy_helper.to_array(place) == 0

    def keeps_tokens_apart(node: NodeProto) -> bool:
        if node.op_type == "MatMul":
            return node.input[1] not in data
        if node.op_type == "LayerNormalization":
            return bool(surgery.attributes_of(node).get("axis", -1) == -1)
        weights = [stored.get(name) for name in node.input if name not in data]
        return node.op_type in _BY_VALUE and all(t is not None and len(t.dims) < 2 for t in weights)

    needed_whole, narrowed = {info.name for info in graph.output}, set[str]()
    for node in reversed(graph.node):
        if (
            keeps_tokens_apart(node)
            and node.output[0] in data
            and node.output[0] not in needed_whole
        ):
            narrowed.add(node.output[0])
        elif not reads_first_token(node):
            needed_whole.update(surgery.reads_of(node))
    if narrowed:
        _cut_inputs(graph, narrowed, data)


def _cut_inputs(graph: GraphProto, narrowed: set[str], data: set[str]) -> None:
    """Give the nodes that write `narrowed` only the first token of what they read from others."""
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int64), "first_token"))
    nodes, cut = [], set[str]()
    for node in graph.node:
        for place, name in enumerate(node.input if narrowed.intersection(node.output) else ()):
            if name in data and name not in narrowed:
                node.input[place] = first = f"{name}/first_token"
                if name not in cut:
                    nodes.append(helper.make_node("Gather", [name, "first_token"], [first], axis=1))
                    cut.add(name)
        nodes.append(node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
