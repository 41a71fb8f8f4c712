"""The ONNX nodes of a `TableEncoder`, which begin at an input for each raw column."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import numpy as np

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.formats import guards
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.rules import writes
from sparknorm.formats.onnx.terms import Term, side_by_side
from sparknorm.formats.onnx.write_codings import lookup, mixed, refusal, written_codes
from sparknorm.hashing import GOLDEN_GAMMA, mix
from sparknorm.nn.tables import label_statistics
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.codings import Categories
from sparknorm.nn.tables.label_statistics import LabelStatistics
from sparknorm.nn.tables.tally import HASH_BITS

_MOST_COMBINATIONS = 1 << 22


@writes(nn.TableEncoder)
def _table_encoder(out: Builder, encoder: nn.TableEncoder, table: Wire) -> str:
    refused = [f"{c.column!r} {reason}" for c in encoder.codings if (reason := refusal(c))]
    refused = refused or list(_unlisted_groups(encoder))
    if refused:
        raise FormatError(f"ONNX cannot express these columns:{guards.listing(refused)}")
    by_column = written_codes(out, encoder.codings)
    layout, fixed = (
        Layout(encoder.codings, encoder.views),
        side_by_side(*by_column).cast(np.float32),
    )
    blocks = []
    if len(layout.ramps):
        ramps = fixed.columns(layout.ramps) * layout.ramp_scales - layout.ramp_starts
        blocks.append(ramps.node("Clip", 0, 1))
    if len(layout.one_hot):
        is_slot = fixed.columns(layout.one_hot).test("Equal", layout.one_hot_slots)
        blocks.append(is_slot.cast(np.float32))
    if len(layout.plain):
        blocks.append(fixed.columns(layout.plain))
    if encoder.statistics is not None:
        blocks.append(_statistics(encoder.statistics, fixed, layout.code_count))
    if len(layout.embedded):
        ids = fixed.columns(layout.embedded).cast(np.int64) + layout.first_rows
        vectors = ids.among(encoder.weight.astype(np.float32))
        blocks.append(vectors.rows_of(len(layout.embedded) * encoder.dim))
    return side_by_side(*blocks).name


def _unlisted_groups(encoder: nn.TableEncoder) -> Iterator[str]:
    """A further fit of a fitted net counts new categories too, but does not keep their texts.

    They show as groups that no combination of the listed categories gives.
    """
    if (layer := encoder.statistics) is None:
        return
    names, hashes = {}, {}
    ends = accumulate(len(list(coding.uses())) for coding in encoder.codings)
    for coding, end in zip(encoder.codings, ends, strict=True):
        if isinstance(coding, Categories) and coding.distinct:
            listed = np.rint(np.unique(lookup(coding).codes[:, -1]) / label_statistics.CODE_UNIT)
            names[end - 1] = repr(coding.column)
            hashes[end - 1] = mix(
                listed.astype(np.uint64) + np.array([end], np.uint64) * GOLDEN_GAMMA
            )
    keys, bits = layer.keys.astype(np.int64), HASH_BITS - len(layer.crosses).bit_length()
    for number, cross in enumerate(layer.crosses):
        groups = keys[keys >> bits == number] % (1 << bits)
        if not len(groups) or not set(cross) <= set(hashes):
            continue
        if math.prod(len(hashes[code]) for code in cross) > _MOST_COMBINATIONS:
            continue
        sums = reduce(np.add.outer, (hashes[code] for code in cross)) >> np.uint64(64 - bits)
        if not np.isin(groups, sums.astype(np.int64)).all():
            columns = " or ".join(names[code] for code in cross)
            yield f"{columns} has statistics of categories that a later fit added; fit it anew"
            return


def _statistics(layer: LabelStatistics, codes: Term, code_count: int) -> Term:
    """The layer's hashes in int64, whose sums and products wrap round as those of uint64 do."""
    whole = (codes.clipped(-(2.0**32), 2.0**32) / label_statistics.CODE_UNIT).node("Round")
    places = np.arange(1, code_count + 1, dtype=np.uint64) * GOLDEN_GAMMA
    hashes = mixed(whole.cast(np.int64) + places.view(np.int64))
    crosses = [*layer.crosses, range(code_count)]
    members = np.array([np.bincount(cross, minlength=code_count) for cross in crosses])
    bits = HASH_BITS - len(layer.crosses).bit_length()
    # A product, because runtimes may reduce integers through doubles.
    keys = (hashes.node("MatMul", members.T) >> 64 - bits) + (np.arange(len(crosses)) << bits)
    totals = np.vstack([layer.totals, np.zeros(1 + layer.sums)]).astype(np.float32)
    found = keys.place_among(layer.keys.astype(np.int64)).among(totals)
    counts = found.along("Gather", [0], axis=2).node("Max", 0)
    sums = found.along("Gather", range(1, 1 + layer.sums), axis=2)
    sizes, means = 2 / (counts + 1).node("Sqrt"), sums * 2 / (counts + layer.prior_rows[:, None])
    return sizes.node("Concat", means, axis=2).rows_of(layer.width)
