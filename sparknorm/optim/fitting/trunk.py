"""Setting aside the start of a net that cannot learn, so that a fit runs it once for each row."""

from collections.abc import Callable
from dataclasses import dataclass

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.core.class_names import is_built_in
from sparknorm.core.context import InferenceContext, Runnable, Value, arrays_in, map_arrays
from sparknorm.core.fields import ARRAYS, Kind, arrays_of, field_values
from sparknorm.core.graph import Operation, numbers_in
from sparknorm.core.layer import Layer, on_no_rows
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import result_type, unsized_layers
from sparknorm.nn.containers.parts import part_of
from sparknorm.nn.tables.encoder import CodeEncoder, TableEncoder, encoder_of


@dataclass(frozen=True)
class Split:
    """A net in two parts. `trunk` gives the inputs of `rest`, which have these `types`.

    `joined` takes a trained copy of `rest`, and gives the whole net with its state.
    """

    whole: Module
    trunk: Module
    rest: Module
    types: list[TensorType]
    joined: Callable[[Module], Module]


def may_have_trunk(net: Layer) -> bool:
    return any(map(_is_worth_it, net.modules().values()))


def _is_worth_it(layer: Layer) -> bool:
    """Frozen layers that only scale cost no more in each epoch than reading their results would."""
    is_heavy = isinstance(layer, nn.Linear | nn.Convolution) or not is_built_in(type(layer))
    return layer.never_learns or (layer.frozen and is_heavy)


def split_trunk(net: Module, inputs: Value) -> Split | None:
    """The split of a copy of `net`, for rows of these types, or None if it has no such trunk."""
    if (encoder := encoder_of(net)) is not None:
        return _split_encoder(net, encoder)
    if not may_have_trunk(net) or any(kind.shape is None for kind in arrays_in(inputs)):
        return None
    graph = trace(whole := net.clone(), inputs, training=True)
    fixed = dict(zip(numbers_in(graph.inputs), arrays_in(inputs), strict=True))
    trunk, handed_on = list[Layer](), dict[int, TensorType]()
    for op in graph.operations:
        reads = numbers_in(op.inputs)
        if fixed.keys() >= set(reads) and _is_fixed(op, x := map_arrays(fixed.get, op.inputs)):
            fixed.update(zip(numbers_in(op.outputs), arrays_in(result_type(op, x)), strict=False))
            trunk.append(op.module)
        else:
            handed_on |= {value: fixed[value] for value in reads if value in fixed}
    is_stored = all(k.kind in (FLOAT, INTEGER) and not k.first_axis for k in handed_on.values())
    is_plain = not isinstance(graph.outputs, tuple) and fixed.keys().isdisjoint(
        numbers_in(graph.outputs)
    )
    varies = any(kind.varies for kind in handed_on.values())
    if varies or not (is_stored and is_plain and any(map(may_have_trunk, trunk))):
        return None
    rest = part_of(graph, list(handed_on), graph.outputs)

    def joined(trained: Module) -> Module:
        # `rest` shares its layers with `whole`.
        for mine, theirs in zip(rest.modules().values(), trained.modules().values(), strict=True):
            vars(mine).update(field_values(theirs, Kind.CONFIG, Kind.MODE, *ARRAYS))
        return whole.training() if trained.is_training else whole.evaluate()

    start = part_of(graph, numbers_in(graph.inputs), tuple(handed_on))
    return Split(net, start, rest, list(handed_on.values()), joined)


def _split_encoder(net: Module, encoder: TableEncoder) -> Split:
    """Here the learning begins within a layer: after the encoder has coded the raw columns."""
    coder, learner = encoder.split()

    def joined(trained: Module) -> Module:
        learned = next(m for m in trained.modules().values() if isinstance(m, CodeEncoder))
        return tree.substituted(trained, learned, encoder.joined(learned))

    return Split(net, coder, tree.substituted(net, encoder, learner), [learner.input_type], joined)


def _is_fixed(op: Operation, x: Value) -> bool:
    """Whether the layer gives in every step of a fit what it gives in inference."""
    layer = op.module
    if layer.never_learns:
        return True
    if unsized_layers(layer):
        return False
    if not is_built_in(type(layer)):
        if not all(member.frozen for member in layer.modules().values()):
            return False
        on_no_rows(layer, x, watching := _Watching())
        return not watching.saw_a_difference
    if isinstance(layer, nn.BatchNorm):
        return layer.frozen and layer.use_global_stats is not False
    if isinstance(layer, nn.Dropout):
        return layer.p == 0
    return all(m.frozen or not arrays_of(m, *ARRAYS) for m in layer.modules().values())


class _Watching(InferenceContext):
    """Notes whether a layer asks for anything by which training differs from inference."""

    saw_a_difference = False

    def is_training(self, module: Runnable) -> bool:
        self.saw_a_difference = True
        return False

    def uses_batch_statistics(self, module: Runnable, use_global_stats: bool | None) -> bool:
        self.saw_a_difference |= use_global_stats is False
        return False

    def row_keys(self, rows: int) -> Array:
        self.saw_a_difference = True
        return super().row_keys(rows)
