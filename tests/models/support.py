"""Small tables for tests of whole models."""

import numpy as np
import pandas as pd


def loans(rows=120, seed=0):
    """The columns are not in sorted order. The label follows from years and town."""
    rng = np.random.default_rng(seed)
    years, town = rng.normal(size=rows).round(2), rng.choice(["Oslo", "Lima", "Pune"], rows)
    repaid = np.where(years + (town == "Oslo") + rng.normal(size=rows) / 3 > 0.3, "yes", "no")
    return pd.DataFrame({"years": years, "town": town, "repaid": repaid})
