"""A convolution that does the pointwise steps after it, which would each be a pass over memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Epilogue
from sparknorm.kernels.layout import to_channels_last
from sparknorm.plan.pointwise import Pointwise


@dataclass(frozen=True)
class Addition:
    """The plain sum of some tensors. Unlike other instructions, it takes them one by one."""

    run: Callable[[tuple[Array, ...]], Array]

    def __call__(self, *terms: Array) -> Array:
        return self.run(terms)


@dataclass(frozen=True)
class FusedConvolution:
    """`convolve`, and then any of `maps`, an `addition` with a second input, and a `relu`.

    Args:
        fused_shape: Checks the input. It gives the shape of the output, or None if the kernel
            takes no epilogue.
    """

    convolve: Callable[[Array, Epilogue | None], Array]
    fused_shape: Callable[[Array], Shape | None]
    maps: Pointwise | None = None
    addition: Addition | None = None
    relu: Pointwise | None = None

    def then(self, following: Pointwise) -> FusedConvolution | None:
        """One instruction that does this one and then `following`, if there is such."""
        if following.norm is not None:
            return None
        if self.addition is None:
            return replace(self, maps=self.maps.then(following) if self.maps else following)
        return replace(self, relu=following) if following.is_relu and not self.relu else None

    def __call__(self, x: Array, addend: Array | None = None) -> Array:
        epilogue = self._epilogue(x, addend)
        y = self.convolve(x, epilogue)
        if epilogue is not None:
            return y
        y = self.maps(y) if self.maps else y
        if self.addition and addend is not None:
            y = self.addition(y, addend)
        return self.relu(y) if self.relu else y

    def _epilogue(self, x: Array, addend: Array | None) -> Epilogue | None:
        shape = self.fused_shape(x)
        if self.maps is None or shape is None:
            return None
        if addend is not None and (addend.shape, addend.dtype) != (shape, x.dtype):
            return None
        (affine, axis), *others = self.maps.passes(shape, x.dtype)
        if others or axis != 1:
            return None
        return Epilogue(
            affine, None if addend is None else to_channels_last(addend), bool(self.relu)
        )
