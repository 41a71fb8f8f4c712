"""The ONNX nodes of a `TableEncoder`, which begin at an input for each raw column."""

import numpy as np

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.formats import guards
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.rules import writes
from sparknorm.formats.onnx.terms import Term, side_by_side
from sparknorm.formats.onnx.write_codings import mixed, refusal, written_codes
from sparknorm.hashing import GOLDEN_GAMMA
from sparknorm.nn.tables import label_statistics
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.label_statistics import LabelStatistics


@writes(nn.TableEncoder)
def _table_encoder(out: Builder, encoder: nn.TableEncoder, table: Wire) -> str:
    refused = [f"{c.column!r} {reason}" for c in encoder.codings if (reason := refusal(c))]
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


def _statistics(layer: LabelStatistics, codes: Term, code_count: int) -> Term:
    """The layer's hashes in int64, whose sums and products wrap round as those of uint64 do."""
    whole = (codes.clipped(-(2.0**32), 2.0**32) / label_statistics.CODE_UNIT).node("Round")
    places = np.arange(1, code_count + 1, dtype=np.uint64) * GOLDEN_GAMMA
    hashes = mixed(whole.cast(np.int64) + places.view(np.int64))
    crosses = [*layer.crosses, range(code_count)]
    members = np.array([np.bincount(cross, minlength=code_count) for cross in crosses])
    bits = layer.key_bits
    # A product, because runtimes may reduce integers through doubles.
    keys = (hashes.node("MatMul", members.T) >> 64 - bits) + (np.arange(len(crosses)) << bits)
    totals = np.vstack([layer.totals, np.zeros(1 + layer.sums)]).astype(np.float32)
    found = keys.place_among(layer.keys.astype(np.int64)).among(totals)
    counts = found.along("Gather", [0], axis=2).node("Max", 0)
    sums = found.along("Gather", range(1, 1 + layer.sums), axis=2)
    sizes, means = 2 / (counts + 1).node("Sqrt"), sums * 2 / (counts + layer.prior_rows[:, None])
    return sizes.node("Concat", means, axis=2).rows_of(layer.width)
