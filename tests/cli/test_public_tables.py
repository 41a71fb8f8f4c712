"""Tables as their publishers saved them, against pandas.

They are not part of the project. The tests look for them in the folder that the variable
SPARKNORM_PUBLIC_TABLES names, or else in ../shared/public/tables, and skip without them.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparknorm

BESIDE_THE_PROJECT = Path(__file__).parents[3] / "shared/public/tables"
FOLDER = Path(os.environ.get("SPARKNORM_PUBLIC_TABLES", BESIDE_THE_PROJECT))
ADULT = (
    "age,workclass,fnlwgt,education,education_num,marital_status,occupation,relationship,race,"
    "sex,capital_gain,capital_loss,hours,country,income"
)
# For each file: its numeric columns, the flags that it needs, and the same for pandas.
TABLES = {
    "laucnty16.csv": (
        "Labor Force,*employed,Unemployment*",
        ["--thousands", ","],
        {"thousands": ","},
    ),
    "iamc_db.csv": ("2*", ["--header", "--handle-invalid", "skip"], {}),
    "GLB.Ts+dSST.csv": (
        "*",
        ["--missing", "***", "--handle-invalid", "skip"],
        {"skiprows": 1, "na_values": "***"},
    ),
    "adult-train.csv": (
        "age,fnlwgt,education_num,capital_*,hours",
        ["--names", ADULT],
        {"names": ADULT.split(",")},
    ),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.slow
def test_fit_and_predict_agree_with_pandas(spark, run, tmp_path, name):
    if not (path := FOLDER / name).exists():
        pytest.skip(f"there is no {path}")
    columns, flags, options = TABLES[name]
    run("fit", "--input", path, "--columns", columns, *flags, "--save", "m.safetensors")
    run(
        "predict", "--input", path, "--model", "m.safetensors", *flags, "--output", tmp_path / "out"
    )

    numbers = pd.read_csv(path, **options).select_dtypes("number").dropna()
    if name == "laucnty16.csv":
        numbers = numbers.iloc[:, 3:]  # The first are codes and the year.
    scaler = sparknorm.load("m.safetensors")[0]
    assert_allclose(scaler.running_mean, numbers.mean(), rtol=1e-9)
    assert_allclose(np.sqrt(scaler.running_var), numbers.std(), rtol=1e-9, atol=1e-12)
    varying = (numbers.nunique() > 1).to_numpy()
    expected = ((numbers - numbers.mean()) / numbers.std()).to_numpy()
    written = np.stack(pd.read_parquet(tmp_path / "out").output)
    assert_allclose(written, np.where(varying, expected, 0), atol=1e-9)
