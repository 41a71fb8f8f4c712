"""Adding the counts and the new categories of further rows to a fitted encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.nn.layers.ensemble import EnsembleLinear
from sparknorm.nn.layers.linear import Linear
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.codings import MOST_ONE_HOT, Bag, Binned, Categories, Coding, Use
from sparknorm.nn.tables.encoder import TableEncoder

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile
    from sparknorm.nn.tables.tally import Tally

# A one-hot column stays so, and each of its values costs every row a feature.
_MOST_ONE_HOT_GROWN, _MOST_NUMBERS = 1024, 128
# A rarer number may be no id at all, and a rarer category is better left to label statistics.
_ROWS_OF_AN_ID = 10


class Grown(NamedTuple):
    """An encoder and the layer that reads it, with the rows and the features of new values."""

    encoder: TableEncoder
    reader: Linear | EnsembleLinear
    new_rows: Array
    new_features: Array


def grown(
    old: TableEncoder, reader: Linear | EnsembleLinear, profiles: Mapping[str, Profile]
) -> Grown:
    """Copies of the two layers, which give for a new category what they gave for an unseen one."""
    encoder, reader = old.clone(), reader.clone()
    encoder.codings = tuple(_counted(each, profiles[each.column], old) for each in encoder.codings)
    before, after = Layout(old.codings, old.views), Layout(encoder.codings, old.views)
    # In the embedding and among the features, a column's new slots come after its old ones.
    tables = np.append(before.embedded, before.bags)
    added = after.appended - before.appended
    rows = np.repeat(np.cumsum(before.sizes[tables]), added[tables])
    initial = np.zeros((len(rows), old.dim))
    unseen = old.weight[np.repeat(before.first_rows, added[before.embedded])]
    initial[: len(unseen)] = unseen
    encoder.table_rows = after.table_rows
    encoder.weight = np.insert(old.weight, rows, initial, axis=0)
    is_new = after.one_hot_slots >= before.slot_ends[after.one_hot]
    features = len(after.ramps) + np.flatnonzero(is_new)
    places = features - np.arange(len(features))
    encoder.width = reader.in_features = (old.width or 0) + len(features)
    if isinstance(reader, Linear):
        reader.weight = np.insert(reader.weight, places, 0, axis=1)
    elif reader.shared_weight is not None:
        reader.shared_weight = np.insert(reader.shared_weight, places - sum(reader.own), 0, axis=0)
    return Grown(encoder, reader, rows + np.arange(len(rows)), features)


def _counted(old: Coding, profile: Profile, encoder: TableEncoder) -> Coding:
    """A copy that also counts the rows of `profile`, and has slots for their new values."""
    coding = tree.recast(old, type(old))
    coding.rows += profile["rows"].value
    if old.nulls or isinstance(old, Binned):  # A first null would change the codes of the others.
        coding.nulls += profile["nulls"].value
    if isinstance(coding, Binned | Categories | Bag) and "slots" in profile:
        slots = profile["slots"]
        added = np.bincount(slots.keys.astype(np.int64), slots.counts, len(coding.counts))
        coding.counts = coding.counts + added
    if isinstance(coding, Binned):
        _add_numbers(coding, profile)
    elif isinstance(coding, Categories) or (isinstance(coding, Bag) and coding.width is None):
        _add_keys(coding, profile, encoder)
    return coding


def _add_numbers(coding: Binned, profile: Profile) -> None:
    """Whole numbers above the last edge may be new ids, which the bins take for the highest."""
    new = profile["moments"]
    if coding.mean is None or coding.variance is None or not new.count[0]:
        return
    share = new.count[0] / coding.counts[: coding.edge_counts[0]].sum()
    shift = new.mean[0] - coding.mean
    within = (1 - share) * coding.variance + share * new.variance()[0]
    coding.variance = within + share * (1 - share) * shift * shift
    coding.mean += share * shift
    if "unknown" in profile and len(coding.edges) > 1 and not (coding.edges % 1).any():
        unknown = profile["unknown"]
        chosen = _commonest(unknown, _ROWS_OF_AN_ID, _MOST_NUMBERS - len(coding.new_numbers))
        coding.new_numbers += tuple(unknown.highest[chosen].tolist())
        coding.new_counts += tuple(unknown.counts[chosen].tolist())


def _add_keys(coding: Categories | Bag, profile: Profile, encoder: TableEncoder) -> None:
    if coding.shift:  # Its slots are hash buckets, which new values share.
        return
    unknown, is_one_hot = profile["unknown"], next(coding.uses())[0] is Use.ONE_HOT
    least = encoder.min_count or (2 if profile["rows"].value < 2000 else 5)
    if isinstance(coding, Categories) and coding.distinct > MOST_ONE_HOT:
        least = encoder.min_count or 5
    most = _MOST_ONE_HOT_GROWN if is_one_hot else encoder.max_categories
    chosen = _commonest(unknown, least, most - len(coding.keys))
    keys, counts = unknown.keys[chosen], unknown.counts[chosen]
    coding.keys = np.append(coding.keys, keys)
    coding.counts = np.concatenate([coding.counts[:1] - counts.sum(), coding.counts[1:], counts])
    coding.appended += len(keys)
    if isinstance(coding, Categories):
        keep_new_texts(coding, profile, keys.tolist())


def keyed_categories(encoder: TableEncoder) -> list[Categories]:
    """The columns in which a further fit gives label statistics even to a value without a slot."""
    if encoder.statistics is None or encoder.statistics.frozen:
        return []
    return [each for each in encoder.codings if isinstance(each, Categories) and each.distinct]


def keep_new_texts(coding: Categories, profile: Profile, new_keys: Sequence[int] = ()) -> None:
    """Add the texts of further rows. A coding that lacks some of its names or texts keeps none."""
    if "texts" not in profile:
        return
    known, new = coding.texts(), profile["texts"]
    if coding.category_names:
        names = (*coding.category_names, *map(profile["names"].by_hash.get, new_keys))
        coding.category_names = () if None in names else names
    if known and coding.rules > 1:
        texts, coding.vocabulary = new.including(known).values, None
        if texts is None:
            coding.category_names = ()
        else:
            coding.keep_texts(texts)


def _commonest(values: Tally, least: int, room: int) -> Array:
    """The places of up to `room` values that have `least` rows. A tally that was cut has none."""
    places = np.argsort(-values.counts, kind="stable")[: 0 if values.shift else max(room, 0)]
    return np.sort(places[values.counts[places] >= least])
