"""The onnx package's own test cases, for every operator that we import.

A case is run with its weights and settings as constants. It must either match or be refused:
none may give a wrong answer. `pytest -m slow -s` on this file prints the counts.
"""

import warnings
from collections import Counter

import numpy as np
import pytest
from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from sparknorm.errors import FormatError, ShapeError
from sparknorm.formats import onnx
from sparknorm.formats.onnx.rules import OPERATORS
from tests.formats.onnx.models import listed, written

JOINS = ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Concat")
PUBLISHED_COUNT = 200  # in docs/onnx.md


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def outcome(case, folder):
    model = ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = ([as_array(value) for value in part] for part in case.data_sets[0])
    several = model.graph.node[0].op_type in JOINS
    fed = []
    for index, (info, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if index == 0 or (several and np.ndim(array) == np.ndim(inputs[0])):
            fed.append(array)
        else:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
    try:
        net = onnx.load(written(folder, model))
        actual = listed(net.predict(tuple(fed) if len(fed) > 1 else fed[0]))
    except (FormatError, ShapeError) as error:
        return "refused", str(error).splitlines()[:2][-1]
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape, case.name
        np.testing.assert_allclose(got, wanted, case.rtol, max(case.atol, 1e-6), err_msg=case.name)
    return "passed", ""


@pytest.mark.slow
def test_no_case_gives_a_wrong_answer(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in collect_testcases(None)
            if len(case.model.graph.node) == 1
            and "_expanded" not in case.name
            and case.model.graph.node[0].op_type in OPERATORS
            and case.model.graph.input
            and case.model.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT
        ]
    outcomes = {case.name: outcome(case, tmp_path) for case in cases}
    for name, (verdict, reason) in outcomes.items():
        print(verdict, name, reason)
    counts = Counter(verdict for verdict, _ in outcomes.values())
    print(dict(counts))
    assert counts["passed"] >= PUBLISHED_COUNT
