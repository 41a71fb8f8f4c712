"""From the profiles of a table's columns to a coding for each, or a reason to leave it out."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import DataError
from sparknorm.nn.tables import raw
from sparknorm.nn.tables.codings import (
    KEY_RULES,
    MOST_ONE_HOT,
    TIME_PARTS,
    Bag,
    Binned,
    Categories,
    Coding,
    Scaled,
)
from sparknorm.nn.tables.inference import are_categories, count_of, inferred
from sparknorm.nn.tables.module_coding import MODULE, ModuleCoding
from sparknorm.nn.tables.profile import (
    MOST_BINNED_ELEMENTS,
    MOST_NAMES,
    MOST_SCALED_ELEMENTS,
    Profile,
)
from sparknorm.nn.tables.spellings import SPELLING_BITS
from sparknorm.nn.tables.tally import Tally

CONSTANT, ID_LIKE, TOO_RARE = "constant", "looks like an id", "no value is frequent enough"

_FEWEST_BINS, _MOST_BINS, _BINS_OF_A_TABLE = 2, 48, 1536
# Sparse Vectors are those with fewer values other than 0.
_SPARSE_SHARE = 0.1
# In an id, values repeat at most this often.
_ID_REPEATS = 1.1
# Whole numbers or times may be ids if there are more different ones, with so many rows each.
_FEWEST_IDS, _ROWS_OF_AN_ID = 128, 3
# Fewer will do where they lie so far apart, unlike ages or counts.
_SCATTERED = 10
_FEWEST_FOR_CHARACTERS = 100
_DAYS_OF_A_CYCLE, _FEWEST_CYCLES = (365, 30, 7, 1), 1.8
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|row)$)|[a-z]I[dD]$|^Unnamed: 0$|^_c0$")


@dataclass(frozen=True)
class Options:
    """The encoder's arguments. Those that are None follow from the size of the table.

    `for_ensemble` adds the codes that only an ensemble reads: z-scores beside bins, and keys.
    """

    treatments: Mapping[str, str]
    bins: int | None
    min_count: int | None
    for_ensemble: bool = False


def choose(
    profiles: Mapping[str, Profile], options: Options, modules: Mapping[str, ModuleCoding]
) -> tuple[list[Coding], dict[str, str]]:
    """The codings, and the reason for each column that has none.

    `modules` has the codings of the columns whose treatment is a module, by name in lower case.
    """
    rows = max((profile["rows"].value for profile in profiles.values() if profile), default=0)
    if not rows:
        raise DataError("there are no rows to train on")
    min_count = options.min_count or (2 if rows < 2000 else 5)
    typed = {
        name: inferred(name, profile, options.treatments.get(name), min_count)
        for name, profile in profiles.items()
        if options.treatments.get(name) != MODULE
    }
    # The numbers that may get bins, among which the table's allowance is shared.
    parts = sum(
        isinstance(part, Tally) and "/" in name and ":" not in name
        for profile, _ in typed.values()
        for name, part in profile.items()
        if "array" not in name or profile["lengths"].highest[-1] <= MOST_BINNED_ELEMENTS
    )
    affordable = min(math.isqrt(rows) // 3, _BINS_OF_A_TABLE // max(parts, 1), _MOST_BINS)
    bins = options.bins or max(affordable, _FEWEST_BINS)
    codings, left_out = [], {}
    for name, (profile, written) in typed.items():
        column = _Column(name, profile, written, bins, min_count, options.for_ensemble)
        found = column.coding(options.treatments.get(name))
        if isinstance(found, str):
            left_out[name] = found
        else:
            codings.append(found)
    codings += [
        modules[name.lower()].counted(profiles[name]) for name in profiles if name not in typed
    ]
    serial = [n for n, why in left_out.items() if why == ID_LIKE and raw.NUMBERS in typed[n][0]]
    if not codings and serial:  # Where there is nothing else, a count is what was meant.
        treatments = {**options.treatments, **dict.fromkeys(serial, "number")}
        return choose(profiles, replace(options, treatments=treatments), modules)
    if not codings:
        reasons = ", ".join(f"{name!r} ({reason})" for name, reason in left_out.items())
        raise DataError(
            f"no column is left to learn from: {reasons}; to use one all the same, give it a "
            "treatment in TableEncoder"
        )
    return codings, left_out


@dataclass
class _Column:
    name: str
    profile: Profile
    written: Mapping[str, Any]
    bins: int
    min_count: int
    for_ensemble: bool

    def _count(self, part: str) -> int:
        return count_of(self.profile, part)

    @property
    def _present(self) -> int:
        return self._count("rows") - self._count("nulls")

    @property
    def _common(self) -> dict[str, Any]:
        return {"column": self.name, "rows": self._count("rows"), "nulls": self._count("nulls")}

    def coding(self, treatment: str | None) -> Coding | str:
        """The column's coding, or the reason why it has none."""
        if not self._present:
            return "always null"
        found = self._asked(treatment) if treatment else self._by_type()
        if isinstance(found, str):
            return found
        if not any(size for _, size in found.uses()):
            return TOO_RARE if isinstance(found, Bag) else CONSTANT
        return found

    def _asked(self, treatment: str) -> Coding | str:
        is_array = raw.ARRAYS in self.profile
        if treatment == "category":
            is_list = is_array or raw.LISTS in self.profile
            return self._bag("items") if is_list else self._categories()
        if treatment == "text":
            return self._bag("characters" if self._is_mostly("unspaced") else "words")
        if treatment == "time":
            return self._binned("time", len(TIME_PARTS))
        if is_array:
            return self._array(treatment)
        return self._scaled("number") if treatment == "scaled" else self._binned("number", 1)

    def _by_type(self) -> Coding | str:
        if raw.TEXTS in self.profile:
            return self._text()
        if raw.ARRAYS in self.profile:
            return self._array(None)
        if raw.LISTS in self.profile:
            return self._asked("category")
        return self._asked("time") if raw.TIMES in self.profile else self._number()

    def _number(self) -> Coding | str:
        moments, distinct = self.profile["number"], self.profile["distinct"]
        if not self._count("fractions") and distinct.repeats < _ID_REPEATS and self._present > 1:
            is_serial = (
                self._present >= 100 and moments.highest[0] - moments.lowest[0] < 2 * self._present
            )
            if is_serial or _ID_NAME.search(self.name):
                return ID_LIKE
        return self._binned("number", 1)

    def _text(self) -> Coding | str:
        tally = self.profile["categories"]
        seldom_repeat = not are_categories(tally, self.min_count) or tally.shift
        is_id = tally.repeats < _ID_REPEATS and self._present > 1
        reading = self._reading(is_id) if seldom_repeat else None
        if reading is not None:
            bag = self._bag(reading)
            if len(bag.keys):
                bag.distinct = 0 if is_id else self._category_count()
                return bag
        return ID_LIKE if is_id else self._categories()

    def _reading(self, is_id: bool) -> str | None:
        """The pieces in which to read texts that seldom repeat, if they have any."""
        if self._is_mostly("phrases"):
            return "characters" if self._is_mostly("unspaced") else "words"
        if not self._is_mostly("unspaced") or (is_id and _ID_NAME.search(self.name)):
            return None
        tally, forms = self.profile["categories"], self.profile["forms"]
        are_rare = 2 * tally.counts[tally.counts < self.min_count].sum() >= tally.total
        # Texts that differ only in their numbering are ids.
        differ = len(forms.keys) > 1 or forms.shift
        enough = self._present >= _FEWEST_FOR_CHARACTERS
        return "characters" if differ and enough and (are_rare or is_id) else None

    def _is_mostly(self, part: str) -> bool:
        return 2 * self._count(part) >= self._present

    def _category_count(self) -> int:
        count = len(self.profile["categories"].keys) + bool(self._count("nulls"))
        return count if self.for_ensemble else 0

    def _array(self, treatment: str | None) -> Coding | str:
        lengths = self.profile["lengths"]
        width, varies = int(lengths.highest[-1]), len(lengths.keys) > 1
        if not width:
            return CONSTANT
        if varies and "categories" in self.profile:
            return self._bag("items")
        if width <= MOST_BINNED_ELEMENTS and treatment != "scaled":
            return self._binned("array", width)
        if varies:
            raise DataError(
                f"column {self.name!r} has arrays of {int(lengths.highest[0])} to {width} numbers; "
                "give them one length, or leave the column out"
            )
        is_wide = width > MOST_SCALED_ELEMENTS
        if treatment == "number" and is_wide:
            raise DataError(f"column {self.name!r} is too wide for bins; give it no treatment")
        if treatment is None and (
            is_wide or self.profile["entries"].total < _SPARSE_SHARE * width * self._present
        ):
            return self._bag("entries", width)
        return self._scaled(f"scaled/{width}")

    def _binned(self, reading: str, parts: int) -> Binned:
        tallies = [self.profile[f"{reading}/{index}"] for index in range(parts)]
        if reading == "time":
            tallies = _without_single_cycles(tallies)
        edges, counts = zip(*(_bins(tally, self.bins) for tally in tallies), strict=True)
        with_nulls = [i for i, tally in enumerate(tallies) if tally.total < self._count("rows")]
        moments = self.profile.get(reading)
        is_known = moments is not None and moments.count[0]
        return Binned(
            reading=reading,
            edge_counts=tuple(map(len, edges)),
            flagged=tuple(with_nulls[:1] if reading == "time" else with_nulls),
            mean=moments.mean[0] if moments and is_known else None,
            variance=moments.variance()[0] if moments and is_known else None,
            edges=np.concatenate(edges),
            counts=np.concatenate(counts),
            medians=np.array(list(map(_median, tallies))),
            scales=np.array(list(map(_scale, tallies))) if self.for_ensemble else None,
            distinct=self._id_count(reading) if self.for_ensemble else 0,
            **self.written,
            **self._common,
        )

    def _id_count(self, reading: str) -> int:
        """How many different values there are, if they may be ids or days; and otherwise 0."""
        if reading == "array" or self._count("fractions"):
            return 0
        tally = self.profile["distinct"]
        # The commonest value may stand for "none", as 0 does among amounts.
        count, rows = tally.distinct, tally.total - int(tally.counts.max(initial=0))
        if not MOST_ONE_HOT < count < rows / _ROWS_OF_AN_ID:
            return 0
        values = self.profile[f"{reading}/0"].highest
        return count if count > _FEWEST_IDS or values[-1] - values[0] > _SCATTERED * count else 0

    def _scaled(self, part: str) -> Scaled:
        moments = self.profile[part]
        return Scaled(
            is_array=part != "number",
            mean=np.nan_to_num(moments.mean),
            deviation=np.nan_to_num(moments.deviation()),
            **self.written,
            **self._common,
        )

    def _keyed(self, tally: Tally) -> tuple[Array, dict[str, Any]]:
        """Which keys get a slot, and the fields that follow from that."""
        kept = tally.counts >= self.min_count
        if not tally.shift:  # A rare spelling needs its slot, or it would count as a frequent one.
            values = tally.keys >> SPELLING_BITS
            kept = np.isin(values, values[kept])
        counts = np.concatenate([[tally.counts[~kept].sum()], tally.counts[kept]])
        keys = tally.keys[kept].astype(np.float64)
        fields = {"shift": tally.shift, "keys": keys, "counts": counts, "source": self._source}
        return kept, {"rules": KEY_RULES, **fields, **self._common}

    @property
    def _source(self) -> str:
        if "categories" not in self.profile:
            return "text"
        if raw.TIMES in self.profile:
            return "times"
        if self._count("typed fractions"):
            return "fractions"
        return "text" if self._count("other than integers") else "integers"

    def _categories(self) -> Coding | str:
        tally = self.profile["categories"]
        kept, fields = self._keyed(tally)
        if not self._count("nulls") and (len(tally.keys) == 1 or not kept.any()):
            return CONSTANT if len(tally.keys) == 1 else TOO_RARE
        are_known = len(tally.keys) <= MOST_NAMES and not tally.shift
        by_hash = self.profile["names"].by_hash
        names = tuple(by_hash[key] for key in tally.keys[kept].tolist()) if are_known else ()
        coding = Categories(category_names=names, distinct=self._category_count(), **fields)
        texts = self.profile["texts"].values
        if texts is not None and not tally.shift:
            coding.keep_texts(texts)
        return coding

    def _bag(self, reading: str, width: int | None = None) -> Bag:
        tally = self.profile["categories" if reading == "items" else reading]
        kept, fields = self._keyed(tally)
        largest = None if width is None else tally.highest[kept]
        return Bag(reading=reading, width=width, largest=largest, **fields)


def _bins(tally: Tally, bins: int) -> tuple[Array, Array]:
    """The edges of bins that hold about equally many rows, and the rows up to each edge.

    One value counts for at most a bin, so that a column of mostly zeros has bins for the rest.
    """
    places = np.arange(len(tally.keys))
    if len(places) > bins + 1:
        weights = tally.counts
        for _ in range(32):  # Each cut lowers the sum, and with it the size of a bin.
            weights = np.minimum(weights, max(weights.sum() // bins, 1))
        ends = np.cumsum(weights)
        ranks = np.arange(bins + 1) * (ends[-1] - 1) // bins
        places = np.unique(np.searchsorted(ends, ranks, side="right"))
    return tally.highest[places], np.diff(np.cumsum(tally.counts)[places], prepend=0)


def _without_single_cycles(parts: list[Tally]) -> list[Tally]:
    """The tallies of `TIME_PARTS`, made constant for a cycle that the rows do not go through twice.

    Within a single year a season is the same as a trend, and a model that took it for a season
    would fall back to January's level on the day after its last.
    """
    instants = parts[0]
    if not instants.total:
        return parts
    days = (instants.highest[-1] - instants.highest[0]) / 86_400
    constant = Tally(instants.keys[:1], np.array([instants.total]), np.zeros(1), instants.capacity)
    cycles = zip(parts[1:], _DAYS_OF_A_CYCLE, strict=True)
    return [
        instants,
        *(part if days >= _FEWEST_CYCLES * length else constant for part, length in cycles),
    ]


def _scale(tally: Tally) -> float:
    """The root mean square distance from the median, with the farthest hundredth drawn in."""
    distances = np.abs(tally.highest / 2 - _median(tally) / 2)
    order = np.argsort(distances, kind="stable")
    order = order[distances[order] > 0]
    if not len(order):
        return 1.0
    ends = np.cumsum(tally.counts[order])
    limit = distances[order[np.searchsorted(ends, ends[-1] * 99 // 100)]]
    squares = np.square(np.minimum(distances, limit) / limit) * tally.counts
    return float(limit * math.sqrt(math.fsum(squares) / tally.total) * 2)


def _median(tally: Tally) -> float:
    if not tally.total:
        return 0.0
    return float(tally.highest[np.searchsorted(np.cumsum(tally.counts), (tally.total + 1) // 2)])
