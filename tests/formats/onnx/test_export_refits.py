"""Models whose fit changed more than their weights, in plain onnxruntime."""

import numpy as np
import pandas as pd
import pytest

import sparknorm
from tests.formats.onnx.test_export_models import check


def sales(shops):
    shop = np.tile(shops, 4)
    return pd.DataFrame({"shop": [f"s{i}" for i in shop], "label": (shop % 7 == 0) + 0.01})


@pytest.mark.parametrize("shops", [30, 80])
def test_a_refit_keeps_the_texts_of_new_categories(shops):
    old = sparknorm.fit(sales(np.arange(shops)), max_steps=5, criterion="poisson")
    rows = sales(np.arange(shops + 10))
    check(old, rows)
    check(sparknorm.fit(rows, module=old.module, optimizer="adam", max_steps=5), rows)
    check(sparknorm.fit(rows, module=old.module[0], max_steps=5), rows)
    assert len(old.module[0].codings[0].texts()) == shops
