"""One synchronized optimizer step on one shard of a batch."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sparknorm import kernels
from sparknorm.collective import ALONE, Collective
from sparknorm.core import type_inference
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.fields import Kind
from sparknorm.core.module import Module
from sparknorm.core.snapshot import FieldSnapshot
from sparknorm.errors import ShapeError, TrainingError
from sparknorm.internal import internal
from sparknorm.nn.criteria.losses import Criterion, check_weights
from sparknorm.nn.layers.ensemble import EnsembleLinear
from sparknorm.optim.data.inputs import empty_output, training_dtype, training_inputs
from sparknorm.optim.rules.optimizers import Adam, Optimizer, Update, run_update
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.graph_step import GradientPass, StepInput
from sparknorm.optim.step.training_graph import layer_uses, training_graph


class Trainer:
    """Trains a copy of `module`, in the float type of its parameters, on batches that you supply.

    With a `collective`, each rank passes its own shard of every batch, empty or not, and all end
    with the same weights. `total_steps` and `steps_per_epoch` serve the schedules that need them.

    You may change `module` between steps: assign weights, or freeze layers. A step always trains,
    whatever the module's mode.
    """

    def __init__(
        self,
        module: Module,
        optimizer: Optimizer,
        criterion: Criterion,
        collective: Collective = ALONE,
        *,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.dtype = training_dtype(module)
        self.module = module.astype(self.dtype).training()
        self.steps = 0
        self._optimizer = optimizer
        self._criterion = criterion
        self._collective = collective
        self.lengths = (total_steps, steps_per_epoch)
        self._buffers: FlatBuffers | None = None
        # What the last `step` was prepared for, and the form of its output.
        self._prepared: tuple[Module, FieldSnapshot, Value, Value] | None = None

    @internal
    def prepare(self, input_types: Value) -> FlatBuffers:
        """Get ready for `run_step` on such rows, with the module's fields as they are now."""
        training_dtype(self.module)
        graph = training_graph(self.module, input_types)
        state_names = self._optimizer.state_names
        buffers = FlatBuffers(self.module, self.dtype, state_names, layer_uses(graph))
        if self._buffers is not None:
            buffers.continue_from(self._buffers)
        self._buffers = buffers
        # Only Adam's steps are of about the learning rate, against which sparsity is measured.
        layers = self.module.modules().values() if isinstance(self._optimizer, Adam) else ()
        self._sparse = [
            m for m in layers if isinstance(m, EnsembleLinear) and m.sparsity and not m.frozen
        ]
        self._gradient_pass = GradientPass(graph, self._criterion, buffers, self._collective)
        return buffers

    @property
    def learning_rate(self) -> float:
        """The rate of the next step."""
        schedule = self._optimizer.schedule
        return self._optimizer.lr * (schedule.factor(self.steps, *self.lengths) if schedule else 1)

    def step(self, x: Value, target: ArrayLike, weights: ArrayLike | None = None) -> float:
        """Update the weights once, and return the global batch's mean loss before the update.

        `x` is a batch, or for a net with several inputs a tuple or a dict of batches.
        """
        x, types = training_inputs(self.module, x, self.dtype)
        batch = StepInput(
            x, np.asarray(target, np.float64), None if weights is None else np.asarray(weights)
        )
        parts = [*arrays_in(x), batch.target]
        if batch.weights is not None:
            check_weights(batch.weights)
            parts.append(batch.weights)
        if len({part.shape[:1] for part in parts}) > 1:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ShapeError(f"the inputs, targets and weights differ in their rows: {shapes}")
        self._criterion.check_targets(self._prepared_output(types), batch.target)
        loss, weight = self.run_step(batch)
        return loss / (weight or 1)

    def _prepared_output(self, types: Value) -> Value:
        """Prepare again if the caller has changed the module or the type of the rows."""
        if self._prepared is not None:
            module, snapshot, known_types, output = self._prepared
            if module is self.module and snapshot.still_holds() and known_types == types:
                return output
        type_inference.sized(self.module, types, seed=0)
        output = empty_output(self.module, types)
        self.prepare(types)
        snapshot = FieldSnapshot(self.module.modules().values(), Kind.MODE)
        self._prepared = self.module, snapshot, types, output
        return output

    @internal
    def run_step(self, batch: StepInput) -> tuple[float, float]:
        """`step` without its checks, after `prepare`. Returns the sums of losses and weights."""
        buffers = self._buffers
        assert buffers is not None
        # A diverging fit is reported once, below, instead of by NumPy at every layer.
        with np.errstate(all="ignore"):
            commit = self._gradient_pass(batch)
            self._collective.all_reduce(buffers.message)
            buffers.add_up_uses()
            for table in buffers.tables.values():
                table.exchange(self._collective)
        loss, weight = buffers.loss_and_weight.tolist()
        if not math.isfinite(loss):
            raise TrainingError(
                f"the loss became {loss} at step {self.steps + 1}; try a lower learning rate, "
                "a warm-up, gradient clipping or scaled features"
            )
        commit()
        scale = self._clipped_scale(buffers, 1 / weight if weight else 0.0)
        rate = self.learning_rate
        for place, lr_mult, decay_mult in buffers.runs:
            update = Update(self.steps, rate * lr_mult, decay_mult, scale)
            state = [values[place] for values in buffers.state]
            weights, gradients = buffers.weights[place], buffers.gradients[place]
            run_update(self._optimizer, weights, gradients, state, update)
        for table in buffers.tables.values():
            lr_mult, decay_mult = table.multipliers
            table.update(self._optimizer, Update(self.steps, rate * lr_mult, decay_mult, scale))
        for layer in self._sparse:
            layer.shrink(rate)
        self.steps += 1
        return loss, weight

    def _clipped_scale(self, buffers: FlatBuffers, scale: float) -> float:
        """The factor that turns the summed gradients into the clipped mean."""
        optimizer = self._optimizer
        parts = [buffers.gradients, *(table.gradient for table in buffers.tables.values())]
        if optimizer.clip_value is not None and scale:
            bound = optimizer.clip_value / scale
            for gradients in parts:
                np.clip(gradients, -bound, bound, out=gradients)
        if optimizer.clip_norm is not None:
            squares = np.square(np.concatenate(parts), dtype=np.float64).reshape(1, -1, 1)
            norm = scale * math.sqrt(kernels.active().sum_along(squares).item())
            scale *= optimizer.clip_norm / max(norm, optimizer.clip_norm)
        return scale
