"""Models saved by BigDL 2.4.0, against the outputs that it gave for them."""

import contextlib
import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.formats import bigdl
from sparknorm.formats.bigdl.schema import module_message

DATA = Path(__file__).parents[2] / "data" / "bigdl"
LAYERS = DATA / "layers"
RECORDED = dict(np.load(LAYERS / "recorded.npz"))


def recorded(name, kind):
    return tuple(array for key, array in RECORDED.items() if key.startswith(f"{name}.{kind}"))


def message_of(path):
    return module_message().FromString(path.read_bytes())


def load_message(message, folder):
    (folder / "edited.bigdl").write_bytes(message.SerializeToString())
    return bigdl.load(folder / "edited.bigdl")


@pytest.mark.parametrize("name", ["mlp", "convnet"])
def test_single_and_split_files_match_bigdl(name):
    case = json.loads((DATA / f"{name}.json").read_text())
    x, y = (
        np.float32(case[key]["data"]).reshape(case[key]["shape"]) for key in ("input", "output")
    )
    single = bigdl.load(DATA / f"{name}.bigdl")
    np.testing.assert_allclose(single.predict(x), y, rtol=0, atol=1e-5)
    assert bigdl.load(DATA / f"{name}_split.bigdl", DATA / f"{name}_split.bin") == single


@pytest.mark.parametrize("name", sorted({p.stem for p in LAYERS.glob("*.bigdl")} - {"unsupported"}))
def test_layers_and_containers_match_bigdl(name):
    net, x = bigdl.load(LAYERS / f"{name}.bigdl"), recorded(name, "x")
    for run in (net.predict, net.forward):
        y = run(x if len(x) > 1 else x[0])
        outputs = y.values() if isinstance(y, dict) else [y]
        for got, wanted in zip(outputs, recorded(name, "y"), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-5)


def test_structure_names_and_mode_carry_over():
    mlp = bigdl.load(DATA / "mlp.bigdl")
    assert (type(mlp), mlp.name, mlp[0].name, len(mlp)) == (nn.Sequential, "mlp", "l0", 6)
    assert mlp[3] == nn.MulConstant(0.5, name="l3")
    graph = bigdl.load(LAYERS / "residual_graph.bigdl")
    assert isinstance(graph, nn.Graph)
    assert (graph["bn"].eps, graph["bn"].momentum) == (1e-5, 0.1)
    assert not any(module.is_training for module in graph.modules().values())


def test_the_package_and_weight_fields_of_older_releases(tmp_path):
    message = message_of(DATA / "mlp.bigdl")
    for module in (message, *message.members):
        module.type = module.type.replace(".dllib", "")
        for field, tensor in zip((module.weight, module.bias), module.parameters, strict=False):
            field.CopyFrom(tensor)
        del module.parameters[:]
    assert load_message(message, tmp_path) == bigdl.load(DATA / "mlp.bigdl")


def test_everything_unsupported_is_listed_in_one_error():
    with pytest.raises(FormatError, match=r"layer ELU .*\n.*layer SoftPlus .*\n.*equal th and v"):
        bigdl.load(LAYERS / "unsupported.bigdl")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "separate file; pass that as `weights`"),
        (DATA / "convnet_split.bin", "belongs to another model"),
        (DATA / "mlp.bigdl", "mlp.bigdl is damaged, or is not a BigDL weights file"),
    ],
)
def test_missing_or_wrong_weights(weights, message):
    with pytest.raises(FormatError, match=message):
        bigdl.load(DATA / "mlp_split.bigdl", weights)


def test_damaged_weights(tmp_path):
    content, path = bytearray((DATA / "mlp_split.bin").read_bytes()), tmp_path / "weights.bin"
    struct.pack_into(">I", content, 16, 2**31)  # the size of the first record
    path.write_bytes(content)
    with pytest.raises(FormatError, match="checksum does not match"):
        bigdl.load(DATA / "mlp_split.bigdl", path)
    path.write_bytes(content[:-16] + hashlib.md5(content[:-20]).digest())
    with pytest.raises(FormatError, match=r"weights\.bin is damaged"):
        bigdl.load(DATA / "mlp_split.bigdl", path)


@pytest.mark.parametrize(
    ("shape", "strides", "message"),
    [
        ([8, 600], [600, 1], "needs 4800 values, but its storage has"),
        ([2**20, 2**20], [0, 0], "more than 4 values for each of its bytes"),
        ([8, 6], [-6, 1], "impossible shape"),
    ],
)
def test_a_tensor_cannot_reach_beyond_its_storage(shape, strides, message, tmp_path):
    model = message_of(DATA / "mlp.bigdl")
    weight = model.members[0].parameters[0]
    weight.shape[:], weight.strides[:] = shape, strides
    with pytest.raises(FormatError, match=message):
        load_message(model, tmp_path)


def test_limits_of_nesting_and_layers(tmp_path):
    sequential = message_of(DATA / "mlp.bigdl").type
    deep = innermost = module_message()(type=sequential)
    for _ in range(70):
        innermost = innermost.members.add(type=sequential)
    with pytest.raises(FormatError, match="nested more than 64 deep"):
        load_message(deep, tmp_path)
    long = module_message()(type=sequential, members=[{"type": sequential}] * 10_001)
    with pytest.raises(FormatError, match="more than 10,000 layers"):
        load_message(long, tmp_path)


def test_a_graph_with_a_cycle(tmp_path):
    graph = message_of(LAYERS / "residual_graph.bigdl")
    next(member for member in graph.members if member.name == "conv").sources.append("bn")
    with pytest.raises(FormatError, match="cycle"):
        load_message(graph, tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "names no module type"), (b"\xac\xed\x00\x05", "saveModel"), (b"hello", "damaged")],
)
def test_other_files(content, message, tmp_path):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        bigdl.load(tmp_path / "other")


@settings(max_examples=500)
@given(path=st.sampled_from(sorted(LAYERS.glob("*.bigdl"))), seed=st.integers(0, 2**32))
def test_a_damaged_file_loads_or_is_refused(path, seed, tmp_path):
    rng, content = np.random.default_rng(seed), np.fromfile(path, np.uint8)
    content[rng.integers(len(content), size=rng.integers(1, 4))] = rng.integers(256)
    content[: rng.integers(len(content)) if seed % 10 == 0 else None].tofile(tmp_path / "fuzzed")
    with contextlib.suppress(FormatError):
        net = bigdl.load(tmp_path / "fuzzed")
        assert net.clone() == net
