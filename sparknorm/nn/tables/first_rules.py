"""The first rules for the keys of categories and words, on which stored models were trained.

Under them all spellings of a number are one category, and "NA" and its like are null.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.arrow_tables import TEXT
from sparknorm.nn.tables.raw import TIMES, Known, RawColumn
from sparknorm.nn.tables.texts import text_hashes

_NULLS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")
_REWRITES = (
    (r"^(-?)0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?$", r"\1\2\3"),
    ("^(?:True|TRUE)$", "true"),
    ("^(?:False|FALSE)$", "false"),
)


class FirstRulesColumn(RawColumn):
    def _as_texts(self, values: pa.Array) -> pa.Array:
        if self.holds == TIMES:
            values = pa.array(RawColumn(self.name, values).times())
        if pa.types.is_floating(values.type):
            numbers = RawColumn(self.name, values).numbers()
            is_whole = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
            whole = pa.array(np.where(is_whole, numbers, 0).astype(np.int64)).cast(TEXT)
            values = pc.if_else(is_whole, whole, pa.array(numbers, from_pandas=True).cast(TEXT))
        texts = pc.utf8_trim_whitespace(values.cast(TEXT))
        for pattern, plain in _REWRITES:
            texts = pc.replace_substring_regex(texts, pattern, plain)
        return pc.if_else(pc.is_in(texts, pa.array(_NULLS, TEXT)), pa.scalar(None, TEXT), texts)

    def _keys(self, known: Known | None) -> Array:
        return text_hashes(self.distinct[1])
