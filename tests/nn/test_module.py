"""The life cycle, the model file and the engines."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import sparknorm
from sparknorm import nn
from sparknorm.core import tensor_file, tree
from sparknorm.core.model_file import from_bytes
from sparknorm.core.tensor_file import model_bytes
from sparknorm.errors import ConfigError, FormatError, ShapeError, StateError

FORMAT_1 = Path(__file__).parents[1] / "data/format1"


def small_net():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm(2, name="bn"), nn.ReLU())


def test_every_layer_keeps_its_output_until_clear_state(rng):
    net, x = small_net(), rng.normal(size=(4, 3))
    dx = net.backward(x, net.forward(x))
    assert net.grad_input is net[0].grad_input is dx
    assert_array_equal(net.output, np.maximum(net["bn"].output, 0))
    assert net.clear_state()[0].output is None


def test_backward_refuses_misuse(rng):
    net, x = small_net(), rng.normal(size=(4, 3))
    with pytest.raises(StateError, match="forward before backward"):
        net.backward(x, x)
    y = net.forward(x)
    with pytest.raises(StateError, match="input of the last forward"):
        net.backward(x + 1, y)
    with pytest.raises(ShapeError, match=r"\(4, 3\), but the output \(4, 2\)"):
        net.backward(x, x)


def test_assignments_are_checked():
    layer = nn.Linear(2, 1)
    layer.weight = [[1, 2]]
    assert layer.weight.dtype == np.float32
    with pytest.raises(ShapeError, match=r"weight must have shape \(1, 2\)"):
        layer.weight = np.ones(2)
    with pytest.raises(AttributeError, match="no field 'wieght'"):
        layer.wieght = 1
    with pytest.raises(ConfigError, match="did you mean 'bias'"):
        layer.set_multipliers("bais", lr_mult=2)


def test_equal_layers_stay_distinct_and_shared_ones_shared():
    shared = nn.Linear(2, 2)
    net = nn.Sequential(nn.ReLU(), shared, nn.ReLU(), shared).clone()
    assert list(net.modules()) == ["", "0", "1", "2"]
    assert net[1] is net[3]


def test_repr_shows_what_differs_from_the_defaults():
    assert (
        repr(nn.BatchNorm(2, eps=0.1, name="bn")) == "BatchNorm(num_features=2, eps=0.1, name='bn')"
    )


def test_predict_follows_the_weights_and_compile_does_not():
    layer, x = nn.Linear(1, 1, bias=False, weight_init=2), np.ones((1, 1))
    compiled = layer.compile()
    layer.weight *= 2
    assert (compiled(x).item(), layer.predict(x).item()) == (2, 4)


def test_a_kept_plan_notices_every_kind_of_change():
    inner = nn.Sequential(nn.BatchNorm(1, eps=0))
    net, x = nn.Sequential(nn.MulConstant(2), inner), np.ones((1, 1))
    assert net.predict(x) == 2
    inner[0].running_mean[0] = 1
    assert net.predict(x) == 1
    inner[0].weight = [3]
    assert net.predict(x) == 3
    net[0].constant = 0
    assert net.predict(x) == -3
    inner.add(nn.ReLU())
    assert net.predict(x) == 0


def test_predict_notices_changes_to_a_large_net():
    net, x = nn.Sequential(nn.Linear(400, 400, weight_init=1, bias_init=0)), np.ones((9, 400), "f4")
    assert (net.predict(x) == 400).all()
    net[0].weight[:] = -1
    assert (net.predict(x) == -400).all()
    net.add(nn.ReLU())
    assert (net.predict(x) == 0).all()


def test_a_frame_of_ids_is_read_by_its_rows():
    net, ids = nn.Embedding(6, 2, pooling="sum"), [[2, 3], [4, 5], [1, 1]]
    for frame in pd.DataFrame(ids), pd.DataFrame({0: ids}):
        assert_array_equal(net.predict(frame), net.predict(ids))


def test_rows_of_several_inputs_are_told_from_their_batches():
    net = nn.Graph(["user", "item"])
    net.add(nn.Reshape([1]), "user", "u").add(nn.Reshape([1]), "item", "i")
    net.add(nn.Concat(), ["u", "i"])
    for x in [(1, 2), (3, 4)], ([1, 3], [2, 4]), [np.array([1, 3]), np.array([2, 4])]:
        assert net.predict(x).tolist() == [[1, 2], [3, 4]]
    rows = [[1, 2], [3, 4], [5, 6]]
    assert net.predict(rows).tolist() == net.predict([[1, 3, 5], [2, 4, 6]]).tolist() == rows
    for x in [[1, 2], [3, 4]], ((1, 2), (3, 4)):
        with pytest.raises(ShapeError, match="could be rows or inputs"):
            net.predict(x)


def test_threads_share_a_plan(rng):
    net = nn.Sequential(nn.Convolution(2, 3, 3), nn.BatchNorm(3), nn.Normalize())
    batches = [rng.normal(size=(2, 2, 4 + i % 3, 4)).astype("fd"[i % 2]) for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(batches, pool.map(net.compile(), batches), strict=True):
            assert_array_equal(y, net.predict(x))


def test_dropout_keeps_the_mean_and_only_acts_in_training(engine):
    layer, x = nn.Dropout(0.25), np.ones((400, 250))
    y = layer.forward(x)
    assert set(np.unique(y)) == {0, 4 / 3}
    assert abs(y.mean(axis=0) - 1).max() < 0.12
    assert abs(y.mean() - 1) < 0.01
    assert (layer.forward(x) != y).any()
    assert_array_equal(layer.evaluate().forward(x), x)


def test_a_model_file_is_plain_safetensors(tmp_path):
    net = small_net()
    net.save(tmp_path / "net.safetensors")
    assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "net.safetensors")["0.weight"], net[0].weight
    )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    nn.ReLU().save(path := tmp_path / "net.safetensors")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*net\.safetensors"):
        small_net().save(path)
    assert sparknorm.load(path) == nn.ReLU()
    assert list(tmp_path.iterdir()) == [path]


@given(st.data())
def test_a_truncated_or_altered_file_is_refused(data):
    net = small_net()
    content = bytearray(model_bytes(net))
    place = data.draw(st.integers(0, len(content) - 1))
    with pytest.raises(FormatError, match=r"^net"):
        from_bytes(bytes(content[:place]), "net")
    content[place] ^= 0x51
    with pytest.raises(FormatError, match=r"^net"):
        from_bytes(bytes(content), "net")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"BatchNorm"', '"os.system"', "unknown module class 'os.system'"),
        ('"num_features": 2', '"num_features": 2000000000', "must have shape"),
        ('"momentum"', '"inertia"', "no field 'inertia'"),
        ('"affine": true', '"affine": "yes"', "must be true or false"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(old, new, message):
    spec, arrays, _ = tree.flatten(small_net())
    spec = json.loads(json.dumps(spec).replace(old, new))
    with pytest.raises(FormatError, match=message):
        from_bytes(tensor_file.dump("model", {"module": spec}, arrays), "net")


def test_other_files_are_named_for_what_they_are():
    with pytest.raises(FormatError, match="plain weights"):
        from_bytes(safetensors.numpy.save({"a": np.ones(1)}), "net")
    with pytest.raises(FormatError, match="format 2 is newer"):
        from_bytes(tensor_file.dump("model", {"format": 2}, {}), "net")
    spec = {"type": "ReLU", "config": {}}
    for _ in range(70):
        spec = {"type": "Sequential", "config": {}, "children": {"layers": [spec]}}
    with pytest.raises(FormatError, match="nested more than 64"):
        from_bytes(tensor_file.dump("model", {"module": spec}, {}), "net")


def test_a_model_saved_in_format_1_opens():
    recorded = np.load(FORMAT_1 / "expected.npz")
    net = sparknorm.load(FORMAT_1 / "model.safetensors")
    assert_allclose(net.predict(recorded["images"]), recorded["outputs"], atol=1e-6)
    assert (net["stem"].frozen, net["head"].multipliers) == (True, {"bias": (2, 0)})


def run_python(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return done.stdout.strip(), done.stderr


def test_importing_the_layers_is_light():
    script = "import sys, sparknorm.nn\n"
    script += "print({'pyspark', 'pandas', 'pyarrow', 'numba'} & set(sys.modules))"
    assert run_python(script)[0] == "set()"


def test_without_numba_the_reference_serves_with_one_warning():
    printed, warnings = run_python(
        "import sys, warnings; sys.modules['numba'] = None; warnings.simplefilter('always')\n"
        "from sparknorm import nn\n"
        "print([nn.BatchNorm(1, eps=0).forward([[1.0], [3.0]]).tolist() for _ in range(3)][-1])"
    )
    assert printed == "[[-1.0], [1.0]]"
    assert warnings.count("using the slower NumPy kernels") == 1


def test_a_model_too_large_to_load_is_not_saved(tmp_path):
    with pytest.raises(FormatError, match="over 32 MiB"):
        nn.ReLU(name="x" * (32 << 20)).save(tmp_path / "net.safetensors")
    assert not list(tmp_path.iterdir())
