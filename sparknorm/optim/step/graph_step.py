"""The forward and backward pass of a training step, run from the net's graph.

Chains of common layers, and the common criteria, run as compiled programs. The rest runs layer by
layer, which is the *plain path*. Both give the same bits.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core.context import (
    Context,
    Pullback,
    Runnable,
    Value,
    applied,
    arrays_in,
    unread_gradient,
)
from sparknorm.core.graph import OperationGraph
from sparknorm.nn import Criterion
from sparknorm.nn.tables.label_statistics import LabelledContext
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.compiled.chain import only_chain, with_chains
from sparknorm.optim.step.compiled.criterion import CompiledCriterion, compiles
from sparknorm.optim.step.training_graph import ending_ensemble

if TYPE_CHECKING:
    from sparknorm.optim.step.compiled.whole_step import WholeStep


class StepInput(NamedTuple):
    """One worker's part of a batch. Outside a fit there are no keys and no virtual shards."""

    x: Value
    target: Array
    weights: Array | None = None
    row_keys: Array | None = None
    shard_edges: Array | None = None

    def repeated(self, times: int) -> "StepInput":
        """For the loss of an output that has so many rows for each of this batch."""
        if times == 1:
            return self
        return self._replace(
            target=np.repeat(self.target, times, axis=0),
            weights=None if self.weights is None else np.repeat(self.weights, times),
            shard_edges=None if self.shard_edges is None else self.shard_edges * times,
        )


class GradientPass:
    """Fills `buffers.message` with this worker's gradients, loss and weight."""

    def __init__(
        self,
        graph: OperationGraph,
        criterion: Criterion,
        buffers: FlatBuffers,
        collective: Collective,
    ) -> None:
        ensemble = ending_ensemble(graph)
        self._members = 1 if ensemble is None else ensemble.members
        self._graph = graph = with_chains(graph, buffers)
        self._only_chain = only_chain(graph) if compiles(criterion) else None
        self._whole: WholeStep | None = None
        self._criterion = criterion
        self._compiled_criterion = CompiledCriterion(criterion, buffers.weights.dtype)
        self._buffers = buffers
        self._collective = collective
        self._learners = {
            id(member)
            for op in graph.operations
            for member in op.module.modules().values()
            if any(not owner.frozen for _, owner, _ in member.parameter_slots())
        }

    def __call__(self, batch: StepInput) -> Callable[[], None]:
        """Run both passes. The result updates the running statistics, if the caller calls it."""
        ctx = _StepContext(self._collective, batch, self._buffers, self._learners)
        if whole_step := self._whole_step(batch.x, ctx):
            whole_step(batch.x, batch.target, batch.weights, ctx)
            return ctx.commit
        self._buffers.message.fill(0)
        for table in self._buffers.tables.values():
            table.clear()
        output, pullback = self._graph.apply(batch.x, ctx)
        totals, gradient = self._loss(output, batch.repeated(self._members))
        pullback(gradient)
        self._buffers.loss_and_weight[:] = totals
        return ctx.commit

    def _whole_step(self, x: Value, ctx: Context) -> "WholeStep | None":
        passes = None if self._only_chain is None else self._only_chain.passes_for(x, ctx)
        if passes is None:
            return None
        if self._whole is None or self._whole.passes is not passes:
            from sparknorm.optim.step.compiled.whole_step import WholeStep

            self._whole = WholeStep(passes, self._criterion, self._buffers.loss_and_weight)
        return self._whole

    def _loss(self, output: Value, batch: StepInput) -> tuple[Array, Value]:
        """The sums of the rows' weighted losses and of their weights, and the gradient."""
        compiled = self._compiled_criterion(output, batch.target, batch.weights, batch.shard_edges)
        if compiled is not None:
            return compiled
        criterion = self._criterion
        by_row = np.zeros((len(batch.target), 2), self._buffers.weights.dtype)
        by_row[:, 1] = 1 if batch.weights is None else batch.weights
        if type(criterion).weighted is Criterion.weighted:
            by_row[:, 0], gradient = criterion.weighted_rows(output, batch.target, batch.weights)
        else:  # A user's own way to weigh the rows gives only their total.
            by_row[:1, 0], gradient = criterion.weighted(output, batch.target, batch.weights)
        return kernels.active().sum_rows(by_row, batch.shard_edges), gradient


class _StepContext(LabelledContext):
    """Skips the backward pass wherever nothing further down learns, as in a frozen trunk."""

    def __init__(
        self, collective: Collective, batch: StepInput, buffers: FlatBuffers, learners: set[int]
    ) -> None:
        super().__init__(collective, batch.row_keys, batch.shard_edges)
        self.target = batch.target
        self._buffers = buffers
        self._learners = learners
        self._uses: dict[tuple[int, str], int] = {}
        self._constants = {id(array): array for array in arrays_in(batch.x)}

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        y, pullback = applied(module, x, self)
        if id(module) in self._learners or self.wants_gradient(x):
            return y, pullback
        self._constants.update((id(array), array) for array in arrays_in(y))
        return y, lambda g: unread_gradient(x)

    def _next_gradient(self, module: Runnable, name: str) -> tuple[Array, bool]:
        """Where this use of a parameter puts its gradient, and whether that still holds zeros."""
        by_use, key = self._buffers.gradients_by_use(module, name), (id(module), name)
        use = self._uses[key] = self._uses.get(key, -1) + 1
        return by_use[min(use, len(by_use) - 1)], use < len(by_use)

    def accumulate(self, module: Runnable, name: str, gradient: Array) -> None:
        if name in module.row_parameters:  # From a layer that ties its weights to this table.
            self.accumulate_rows(module, name, np.arange(len(gradient)), gradient)
        elif not module.frozen:
            total = self._next_gradient(module, name)[0]
            total += gradient

    def accumulate_in_place(
        self, module: Runnable, name: str, write: Callable[[Array], object]
    ) -> None:
        if name in module.row_parameters:
            super().accumulate_in_place(module, name, write)
        elif not module.frozen:
            total, is_fresh = self._next_gradient(module, name)
            gradient = total if is_fresh else np.zeros_like(total)
            write(gradient)
            if not is_fresh:
                total += gradient

    def accumulate_rows(self, module: Runnable, name: str, ids: Array, gradients: Array) -> None:
        if name not in module.row_parameters:
            super().accumulate_rows(module, name, ids, gradients)
        elif not module.frozen:
            self._buffers.tables[id(module), name].add(ids, gradients)

    def is_training(self, module: Runnable) -> bool:
        return True

    def uses_batch_statistics(self, module: Runnable, use_global_stats: bool | None) -> bool:
        # A frozen layer must train as it will predict, since its statistics will not follow.
        return not (module.frozen if use_global_stats is None else use_global_stats)

    def wants_gradient(self, x: Value) -> bool:
        return any(id(array) not in self._constants for array in arrays_in(x))
