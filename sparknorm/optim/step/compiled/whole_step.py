"""Forward pass, loss and backward pass as one program, for a net that is a single chain.

After a large kernel Python runs from a cold cache, so even a few lines of it show in a step's time.
"""

from sparknorm.arrays import Array
from sparknorm.core.context import Context
from sparknorm.kernels.jit import elementwise
from sparknorm.kernels.jit.program import Program
from sparknorm.nn import Criterion
from sparknorm.optim.step.compiled.losses import Loss
from sparknorm.optim.step.compiled.passes import Passes


class WholeStep:
    """Overwrites every gradient of the chain, and `totals` with the sums of loss and weight."""

    def __init__(self, passes: Passes, criterion: Criterion, totals: Array) -> None:
        self.passes = passes
        self._loss = loss = Loss(criterion, passes.space, passes.output)
        self._program = program = Program()
        program.extend(passes.forward)
        program.extend(loss.program)
        program.call(elementwise.copy, loss.totals, totals)
        program.call(elementwise.copy, loss.gradient.flat, passes.output.flat)
        program.extend(passes.backward)

    def __call__(self, x: Array, target: Array, weights: Array | None, ctx: Context) -> None:
        self.passes.load(x, ctx)
        self._loss.load(len(x), target, weights)
        self._program.run(len(x))
