"""The key of a category. Its upper bits stand for the value, and its last for the spelling.

So 7, "7" and "007" have neighbouring keys. They stay apart where a fit saw several, and yet a code
is found again after some reader has taken it for a number.
"""

from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT
from sparknorm.nn.tables.texts import matches, text_hashes

SPELLING_BITS = np.uint64(9)

_NUMERAL = r"^(?:[-+]?(?:\d+\.?\d*|\.\d+)|-?[1-9](?:\.\d+)?[eE][-+]?\d\d?)$"
# A numeral with a plus, an exponent, or more or fewer zeros than it needs.
_UNUSUAL = r"^\+|[eE]|^-?(?:0\d|\.)|^-0$|\.(?:\d*0)?$"
_PARTS = r"^(?P<sign>[-+]?)(?P<head>0*)(?P<whole>\d*)(?P<fraction>\.\d*[1-9])?(?P<tail>\.?0*)$"
_EXPONENT, _WIDENED = 510, 511


class Spelled(NamedTuple):
    """For each text: its key, whether it is a number, and whether that has a fraction."""

    keys: Array
    is_number: Array
    has_fraction: Array


def written(numbers: pa.Array) -> pa.Array:
    """Typed numbers as the shortest text without an exponent, the same for each type."""
    if pa.types.is_integer(numbers.type):
        return numbers.cast(TEXT)
    if pa.types.is_floating(numbers.type):
        numbers = pc.add(numbers.cast(pa.float64()), 0.0)  # -0.0 counts as 0.0
    texts = numbers.cast(TEXT)
    has_exponent = matches(texts, "[eE]")
    expanded = [f"{Decimal(text):f}" for text in pc.filter(texts, has_exponent).to_pylist()]
    texts = _replaced(texts, has_exponent, pa.array(expanded, TEXT))
    if pa.types.is_decimal(numbers.type):
        return pc.replace_substring_regex(texts, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return texts


def spelled(texts: pa.Array) -> Spelled:
    is_number = matches(texts, _NUMERAL)
    if not is_number.any():
        return Spelled(text_hashes(texts), is_number, is_number)
    spellings, unusual = np.zeros(len(texts), np.uint64), is_number & matches(texts, _UNUSUAL)
    if unusual.any():
        plain, spellings[unusual] = _plain(pc.filter(texts, unusual))
        texts = _replaced(texts, unusual, plain)
    has_fraction = is_number & matches(texts, r"\.")
    if has_fraction.any():
        is_widened = has_fraction.copy()
        is_widened[has_fraction], narrow = _widened(pc.filter(texts, has_fraction))
        texts, spellings[is_widened] = _replaced(texts, is_widened, narrow), _WIDENED
    return Spelled(text_hashes(texts) ^ spellings, is_number, has_fraction)


def _plain(numerals: pa.Array) -> tuple[pa.Array, Array]:
    """Each as `written` gives it, and a number for its spelling, which is 0 for that one."""
    has_exponent = matches(numerals, "[eE]")
    expanded = written(pc.filter(numerals, has_exponent).cast(pa.float64()))
    numerals = _replaced(numerals, has_exponent, expanded)
    sign, head, whole, fraction, tail = pc.extract_regex(numerals, _PARTS).flatten()
    signs, zeros, digits, decimals, extra = (
        pc.binary_length(part).to_numpy() for part in (sign, head, whole, fraction, tail)
    )
    is_negative = matches(sign, "-") & (digits + decimals > 0)
    # Without a whole part, the plain form has one zero before the point.
    prefixes = pa.array(["", "0", "-", "-0"], TEXT).take(2 * is_negative + (digits == 0))
    plain = pc.binary_join_element_wise(prefixes, whole, fraction, pa.scalar("", TEXT))
    spellings = (signs > is_negative) << 8 | (zeros - (digits == 0)) % 16 << 4 | extra % 16
    spellings[has_exponent] = _EXPONENT
    return plain, spellings


def _widened(fractions: pa.Array) -> tuple[Array, pa.Array]:
    """Which are a float32 with the digits of a float64, and those with the digits of a float32.

    The float32 0.1 becomes 0.10000000149011612 on its way through Python or JSON.
    """
    values = fractions.cast(pa.float64())
    narrow = values.cast(pa.float32(), safe=False)
    fits = values.to_numpy() == narrow.to_numpy()
    full, short = pc.filter(fractions, fits), pc.filter(narrow, fits).cast(TEXT)
    if not fits.any():
        return fits, short
    short = written(short.cast(pa.float64()))
    shortens = pc.and_(pc.equal(full, written(pc.filter(values, fits))), pc.not_equal(full, short))
    fits[fits] = shortens.to_numpy(zero_copy_only=False)
    return fits, pc.filter(short, shortens)


def same_values(keys: Array, known: Array) -> tuple[Array, Array]:
    """For each key: how many of the sorted `known` spell its value, and the first of those."""
    values, wanted = known >> SPELLING_BITS, keys >> SPELLING_BITS
    first, end = np.searchsorted(values, wanted), np.searchsorted(values, wanted, side="right")
    return end - first, known[np.minimum(first, len(known) - 1)]


def _replaced(texts: pa.Array, where: Array, others: pa.Array) -> pa.Array:
    return pc.replace_with_mask(texts, pa.array(where), others) if len(others) else texts
