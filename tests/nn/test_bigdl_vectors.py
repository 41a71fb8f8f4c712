"""Outputs recorded from BigDL 2.4.0. Where BigDL is wrong, `<name>_math` holds the right value."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sparknorm import nn

CASES = json.loads((Path(__file__).parents[1] / "data/bigdl/vectors.json").read_text())["cases"]
ATTRIBUTES = {
    "gradWeight": "grad_weight",
    "gradBias": "grad_bias",
    "runningMean": "running_mean",
    "runningVar": "running_var",
}


def tensor(record):
    return np.array(record["data"], np.float32).reshape(record["shape"])


def build(case):
    args = case["args"]
    if case["module"] == "MulConstant":
        return nn.MulConstant(args["scalar"], args["inplace"])
    if case["module"].startswith("Normalize"):
        scale = tensor(case["weight"]).ravel() if "weight" in case else None
        return nn.Normalize(float(args["p"]), args["eps"], scale=scale)
    axis = -1 if args.get("data_format") == "NHWC" else 1
    layer = nn.BatchNorm(
        args["n_output"], args["eps"], args["momentum"], args["affine"], channel_axis=axis
    )
    if args["affine"]:
        layer.weight, layer.bias = tensor(case["weight"]), tensor(case["bias"])
    return layer


def replay(module, step):
    x = tensor(step["input"])
    actual = {"output": module.zero_grad().forward(x).copy()}
    actual["gradInput"] = module.backward(x, tensor(step["gradOutput"]))
    actual |= {key: getattr(module, name, None) for key, name in ATTRIBUTES.items()}
    for key, value in actual.items():
        if record := step.get(f"{key}_math", step.get(key)):
            assert_allclose(
                value.ravel(), tensor(record).ravel(), rtol=2e-5, atol=2e-5, err_msg=key
            )


def test_all_cases_are_here():
    assert len(CASES) == 51


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_matches_bigdl(case, engine):
    module = build(case)
    for step in case.get("steps", [case]):
        replay(module, step)
    if "eval" in case:
        replay(module.evaluate(), case["eval"])
        assert_allclose(module.predict(tensor(case["eval"]["input"])), module.output, atol=1e-6)
