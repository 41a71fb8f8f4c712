"""From an SSD detector's offsets and scores to boxes."""

import math

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, arrays_in
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ShapeError, StateError


class DetectionOutput(Module):
    """Decode (offsets, scores, priors), suppress overlaps, and keep each row's best boxes.

    The output is (N, keep_top_k, 7). A box is (0, label, score, xmin, ymin, xmax, ymax). The best
    comes first, and unused places are filled with -1. SSD has the image's place in its batch
    where the 0 is, which would depend on the partitioning. Inference only.

    Args:
        confidence_threshold: A box needs a score above this. None lets all through.
        nms_threshold: A box is dropped if its intersection over union with a better one of its
            class is above this. While above 0.5 it is multiplied by `eta` after each box kept.
        top_k: How many of each class's boxes enter the suppression. None for all.
        background_label: The class that gives no boxes, or None.
        share_location: One box for each prior, rather than one for each prior and class.
        code_type: What the offsets move: "center_size", "corner", or "corner_size" for corners
            in units of the prior's size.
        variance_encoded_in_target: Do not multiply the offsets by the priors' variances.
        clip: Cut the boxes to the image before the suppression.
    """

    takes_several = True

    num_classes: int = config(checks.integer(1))
    keep_top_k: int = config(checks.integer(1), default=200)
    confidence_threshold: float | None = config(
        checks.optional(checks.number()), default=0.01, kw_only=True
    )
    nms_threshold: float = config(checks.number(0), default=0.45, kw_only=True)
    top_k: int | None = config(checks.optional(checks.integer(1)), default=None, kw_only=True)
    eta: float = config(checks.number(0, 1, above=True), default=1.0, kw_only=True)
    background_label: int | None = config(
        checks.optional(checks.integer(0)), default=0, kw_only=True
    )
    share_location: bool = config(checks.flag, default=True, kw_only=True)
    code_type: str = config(
        checks.one_of("center_size", "corner", "corner_size"), default="center_size", kw_only=True
    )
    variance_encoded_in_target: bool = config(checks.flag, default=False, kw_only=True)
    clip: bool = config(checks.flag, default=False, kw_only=True)

    def output_type(self, x: tuple[TensorType, ...]) -> TensorType:
        self._counts([part.batch_shape for part in arrays_in(x)])
        return x[0].reshaped((x[0].first_axis, self.keep_top_k, 7))

    def _counts(self, shapes: list[Shape]) -> tuple[int, int]:
        """The number of priors, and of the sets of offsets that each has."""
        if len(shapes) != 3:
            raise ShapeError(f"{self.label}: expected (offsets, scores, priors)")
        widths = [math.prod(shape[1:]) for shape in shapes]
        count, sets = widths[2] // 8, 1 if self.share_location else self.num_classes
        wanted = [count * sets * 4, count * self.num_classes, count * 8]
        if widths != wanted:
            raise ShapeError(
                f"{self.label}: {count} priors and {self.num_classes} classes need rows of "
                f"{wanted} offsets, scores and prior values, got {widths}"
            )
        return count, sets

    def apply(self, x: tuple[Array, ...], ctx: Context) -> tuple[Array, Pullback]:
        count, sets = self._counts([part.shape for part in arrays_in(x)])
        y = np.full((len(x[0]), self.keep_top_k, 7), -1, x[0].dtype)
        for row, offsets, scores, priors in zip(y, *x, strict=True):
            boxes = self._detect(
                offsets.reshape(count, sets, 4),
                scores.reshape(count, self.num_classes),
                priors.reshape(2, count, 4),
            )
            row[: len(boxes)] = boxes

        def pullback(g: Array) -> Array:
            raise StateError(f"{self.label} has no gradient: train on the layers before it")

        return y, pullback

    def _detect(self, offsets: Array, scores: Array, priors: Array) -> Array:
        floor = -math.inf if self.confidence_threshold is None else self.confidence_threshold
        found = [np.empty((0, 7))]
        for label, column in enumerate(scores.T):
            passed = np.flatnonzero(column > floor)
            if label == self.background_label or not len(passed):
                continue
            best = passed[np.argsort(-column[passed], kind="stable")[: self.top_k]]
            boxes = self._decode(
                offsets[best, 0 if self.share_location else label], priors[:, best]
            )
            kept = self._survivors(boxes)
            heads = np.broadcast_to((0, label), (len(kept), 2))
            found.append(np.column_stack([heads, column[best[kept]], boxes[kept]]))
        merged = np.concatenate(found)
        return merged[np.argsort(-merged[:, 2], kind="stable")[: self.keep_top_k]]

    def _decode(self, offsets: Array, priors: Array) -> Array:
        corners, variances = priors
        moves = offsets if self.variance_encoded_in_target else offsets * variances
        size = corners[:, 2:] - corners[:, :2]
        if self.code_type == "center_size":
            centre = (corners[:, :2] + corners[:, 2:]) / 2 + moves[:, :2] * size
            half = kernels.active().exp(moves[:, 2:]) * size / 2
            boxes = np.hstack([centre - half, centre + half])
        else:
            boxes = corners + (moves if self.code_type == "corner" else moves * np.tile(size, 2))
        return boxes.clip(0, 1) if self.clip else boxes

    def _survivors(self, boxes: Array) -> list[int]:
        """Greedy suppression of boxes in order of falling score."""
        low, high = boxes[:, :2], boxes[:, 2:]
        areas = np.maximum(high - low, 0).prod(axis=1)
        worst_overlap = np.zeros(len(boxes))
        threshold = self.nms_threshold
        kept: list[int] = []
        for index in range(len(boxes)):
            if worst_overlap[index] > threshold:
                continue
            kept.append(index)
            if len(kept) == self.keep_top_k:
                break
            sides = np.minimum(high, high[index]) - np.maximum(low, low[index])
            shared = np.maximum(sides, 0).prod(axis=1)
            union = np.where(shared > 0, areas + areas[index] - shared, 1)
            np.maximum(worst_overlap, shared / union, out=worst_overlap)
            if threshold > 0.5:
                threshold *= self.eta
        return kept
