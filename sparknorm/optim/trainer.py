"""One synchronized optimizer step on one shard of a batch."""

import math
from collections import Counter
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective
from sparknorm.core import tree
from sparknorm.core.context import Context, Pullback, Value, arrays_in, unread_gradient
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, TrainingError
from sparknorm.nn import BatchNorm, Criterion, Identity, ReLU, Sequential
from sparknorm.optim.optimizers import Optimizer, Update


class _StepContext(Context):
    """Skips the backward pass wherever nothing further down learns, as in a frozen trunk."""

    def __init__(
        self,
        collective: Collective,
        row_keys: Array | None,
        x: Array,
        learners: set[int],
        stand_ins: dict[int, Module],
    ) -> None:
        super().__init__(collective, row_keys)
        self._learners = learners
        self._stand_ins = stand_ins
        self._touched: set[tuple[int, str]] = set()
        self._constants = {id(x): x}

    def call(self, module: Module, x: Value) -> tuple[Value, Pullback]:
        y, pullback = self._stand_ins.get(id(module), module).apply(x, self)
        if id(module) in self._learners or self.wants_gradient(x):
            return y, pullback
        self._constants.update((id(array), array) for array in arrays_in(y))
        return y, lambda g: unread_gradient(x)

    def accumulate(self, module: Module, name: str, gradient: Array) -> None:
        self._touched.add((id(module), name))
        super().accumulate(module, name, gradient)

    def accumulate_product(self, module: Module, name: str, left: Array, right: Array) -> None:
        """A step starts from zeros, so its first product can be written in place."""
        if (id(module), name) in self._touched or module.frozen:
            super().accumulate_product(module, name, left, right)
        else:
            self._touched.add((id(module), name))
            np.matmul(left, right, out=module.gradient(name))

    def is_training(self, module: Module) -> bool:
        return True

    def uses_batch_statistics(self, module: Module, use_global_stats: bool | None) -> bool:
        # A frozen layer must train as it will predict, since its statistics will not follow.
        return not (module.frozen if use_global_stats is None else use_global_stats)

    def wants_gradient(self, x: Value) -> bool:
        return any(id(array) not in self._constants for array in arrays_in(x))


class Trainer:
    """Trains a copy of `module`, in the float type of its parameters, on batches that you supply.

    With a `collective`, each rank passes its own shard of every batch, empty or not, and all end
    with the same weights. `total_steps` and `steps_per_epoch` serve the schedules that need them.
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
        self._lengths = (total_steps, steps_per_epoch)
        self._learners = {
            id(member)
            for member in self.module.modules().values()
            if any(not owner.frozen for _, owner, _ in member._parameter_slots())
        }
        self._pack()
        self._stand_ins = _fused_relus(self.module)

    def _pack(self) -> None:
        """Make parameters and gradients views of flat buffers, for one exchange and one update."""
        slots = [
            (owner.multipliers.get(name, (1.0, 1.0)), path, owner, name)
            for path, owner, name in self.module._parameter_slots()
            if not owner.frozen
        ]
        size = sum(getattr(owner, name).size for *_, owner, name in slots)
        self._weights = np.empty(size, self.dtype)
        # The batch's loss and weight ride along with the gradients.
        self._message = np.zeros(size + 2, self.dtype)
        self._gradients = self._message[:size]
        self._state = np.zeros((len(self._optimizer.state_names), size), self.dtype)
        self._places: dict[str, slice] = {}
        self._runs: list[tuple[slice, float, float]] = []
        end = 0
        for (lr_mult, decay_mult), run in groupby(
            sorted(slots, key=lambda s: s[0]), key=lambda s: s[0]
        ):
            start = end
            for _, path, owner, name in run:
                values = getattr(owner, name)
                place = self._places[path] = slice(end, end := end + values.size)
                self._weights[place] = values.reshape(-1)
                vars(owner)[name] = self._weights[place].reshape(values.shape)
                vars(owner)[f"grad_{name}"] = self._gradients[place].reshape(values.shape)
            self._runs.append((slice(start, end), lr_mult, decay_mult))

    @property
    def learning_rate(self) -> float:
        """The rate of the next step."""
        schedule = self._optimizer.schedule
        return self._optimizer.lr * (schedule.factor(self.steps, *self._lengths) if schedule else 1)

    def step(self, x: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None) -> float:
        """Update the weights once, and return the global batch's mean loss before the update."""
        x, target = np.asarray(x, self.dtype), np.asarray(target, np.float64)
        self._criterion.check_targets(self.module.predict(x[:0]), target)
        loss, weight = self._step(x, target, None if weights is None else np.asarray(weights), None)
        return loss / (weight or 1)

    def _step(
        self, x: Array, target: Array, weights: Array | None, row_keys: Array | None
    ) -> tuple[float, float]:
        """Returns the global batch's weighted sum of losses, and its total weight."""
        self._message.fill(0)
        ctx = _StepContext(self._collective, row_keys, x, self._learners, self._stand_ins)
        # A diverging fit is reported once, below, instead of by NumPy at every layer.
        with np.errstate(all="ignore"):
            output, pullback = ctx.call(self.module, x)
            loss, gradient = self._criterion.weighted(output, target, weights)
            pullback(gradient)
            self._message[-2:] = loss, len(x) if weights is None else weights.sum()
            self._collective.all_reduce(self._message)
        loss, weight = self._message[-2:].tolist()
        if not math.isfinite(loss):
            raise TrainingError(
                f"the loss became {loss} at step {self.steps + 1}; try a lower learning rate, "
                "a warm-up, gradient clipping or scaled features"
            )
        ctx.commit()
        scale, rate = self._clipped_scale(1 / weight if weight else 0.0), self.learning_rate
        for run, lr_mult, decay_mult in self._runs:
            update = Update(self.steps, rate * lr_mult, decay_mult, scale)
            state = [values[run] for values in self._state]
            self._optimizer._update(self._weights[run], self._gradients[run], state, update)
        self.steps += 1
        return loss, weight

    def _clipped_scale(self, scale: float) -> float:
        """The factor that turns the summed gradients into the clipped mean."""
        gradients, optimizer = self._gradients, self._optimizer
        if optimizer.clip_value is not None and scale:
            bound = optimizer.clip_value / scale
            np.clip(gradients, -bound, bound, out=gradients)
        if optimizer.clip_norm is not None:
            norm = scale * math.sqrt(np.einsum("i,i", gradients, gradients, dtype=np.float64))
            scale *= optimizer.clip_norm / max(norm, optimizer.clip_norm)
        return scale

    def _arrays(self) -> dict[str, Array]:
        """Writable views of everything that a step changes."""
        arrays = {
            f"module/{path}": array for path, array in tree.flatten(self.module).arrays.items()
        }
        for name, values in zip(self._optimizer.state_names, self._state, strict=True):
            arrays |= {f"{name}/{path}": values[place] for path, place in self._places.items()}
        return arrays


def _fused_relus(net: Module) -> dict[int, Module]:
    """Stand-ins, by id, that make each BatchNorm and the ReLU after it one pass over memory."""
    members = net.modules().values()
    uses = Counter(id(child) for member in members for _, child in member._children())
    stand_ins: dict[int, Module] = {}
    for container in members:
        for norm, relu in pairwise(container) if type(container) is Sequential else ():
            if (
                type(norm) is BatchNorm
                and type(relu) is ReLU
                and uses[id(norm)] == uses[id(relu)] == 1
            ):
                # The twin shares the layer's arrays, its gradients among them.
                twin = BatchNorm.__new__(BatchNorm)
                vars(twin).update(vars(norm), fuse_relu=True)
                stand_ins |= {id(norm): twin, id(relu): Identity()}
    return stand_ins


def training_dtype(module: Module) -> np.dtype[np.floating]:
    if all(owner.frozen for _, owner, _ in module._parameter_slots()):
        raise ConfigError(
            f"{module.label} has nothing to train: no parameters, or only frozen ones"
        )
    return np.result_type(*{array.dtype for array in module.parameters().values()})
