"""Hand-made models: operators in their older forms, refusals, and damaged or hostile files."""

import contextlib
import os
import tracemalloc

import numpy as np
import onnx as onnx_package
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.formats import guards, onnx
from sparknorm.formats.onnx.writer import serialize
from tests.formats.onnx.models import assert_same, model_of, node, run, written

IMAGES = ("N", 2, 5, 4)
WEIGHT = np.arange(12, dtype="f4").reshape(4, 3)
FILTERS = np.linspace(-1, 1, 24, dtype="f4").reshape(2, 2, 2, 3)


def single(operator, *inputs, shape=IMAGES, opset=19, **attributes):
    weights = {f"w{index}": value for index, value in enumerate(inputs)}
    return model_of([node(operator, ["x", *weights], ["y"], **attributes)], shape, opset, **weights)


MATCHING = {
    "old_softmax": single("Softmax", opset=11),
    "old_clip": single("Clip", opset=9, min=-0.5, max=0.25),
    "old_pad": single("Pad", opset=9, pads=[0, 0, 1, 2, 0, 0, 0, 1]),
    "same_lower": single("Conv", FILTERS, auto_pad="SAME_LOWER", strides=[2, 2]),
    "output_padding": single(
        "ConvTranspose", FILTERS, strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 0]
    ),
    "mean_image": single("Sub", np.linspace(0, 1, 20, dtype="f4").reshape(5, 4)),
    "scaled_gemm": single("Gemm", WEIGHT, np.float32([2]), shape=("N", 4), alpha=0.5, beta=3.0),
    "lp_norm": single("LpNormalization", p=1, axis=2),
    "constant_over_x": model_of([node("Div", ["c", "x"], ["y"])], c=np.float32([1, 2, 3, 4])),
    "product_read_twice": model_of(
        [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "b"], ["y"])],
        outputs=("y", "h"),
        w=WEIGHT,
        b=np.float32([1, 2, 3]),
    ),
}


@pytest.mark.parametrize("name", MATCHING)
def test_it_matches_onnxruntime(name, tmp_path, rng):
    path = written(tmp_path, MATCHING[name])
    x = rng.normal(size=(3, *onnx.input_shape(path))).astype("f4")
    assert_same(onnx.load(path).predict(x), run(path, x))


def with_free_sizes(body):
    """A model of images `x`, whose `body` may use the height h and its parity, odd."""
    return onnx_package.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 19]>
        test (float[N, 2, H, W] x) => (float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] rest = {{-1}},
         int64[7] zeros = {{0, 0, 0, 0, 0, 0, 0}}, float[2, 2, 2, 2] ones = {{{"1," * 15} 1}}> {{
            h = Shape<start = 2, end = 3>(x)  w = Shape<start = 3>(x)
            half = Div(h, two)  even = Mul(half, two)  odd = Sub(h, even)
            {body}
        }}""")


@pytest.mark.parametrize(
    "body",
    [
        "pads = Concat<axis = 0>(zeros, odd)  y = Pad(x, pads)",
        "shift = Cast<to = 1>(odd)  y = Add(x, shift)",
        "y = Slice(x, odd, two, one)",
        """flat = Equal(h, one)
        y = If(flat) <then_branch = a () => (float[] p) { p = Neg(x) },
                      else_branch = b () => (float[] q) { q = Relu(x) }>""",
        "shape = Concat<axis = 0>(zero, two, even, rest)  y = Reshape(x, shape)",
        """small = MaxPool<kernel_shape = [1, 1], strides = [1000, 1000]>(x)
        rows = Shape<start = 2, end = 3>(small)  factor = Cast<to = 1>(rows)  y = Mul(x, factor)""",
        """small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        back = ConvTranspose<strides = [2, 2]>(small, ones)
        shape = Concat<axis = 0>(zero, two, h, rest)  y = Reshape(back, shape)""",
        "y = Squeeze(x)",
    ],
    ids=["pad", "add", "slice", "if", "reshape", "long stride", "another's height", "squeeze"],
)
def test_arithmetic_on_a_free_size_is_never_frozen(body, tmp_path):
    with pytest.raises(FormatError, match="free size"):
        onnx.load(written(tmp_path, with_free_sizes(body)))


@pytest.mark.parametrize(
    "shape",
    [
        "zero, two, h, w, one",
        "zero, one, h, rest",
        "zero, rest, pixels",
        "zero, two, pixels",
        "zero, zero, h, w",
    ],
)
def test_a_reshape_follows_free_sizes(shape, tmp_path, rng):
    body = f"""pixels = Mul(h, w)  active = Relu(x)
        shape = Concat<axis = 0>({shape})  y = Reshape(active, shape)"""
    net = onnx.load(path := written(tmp_path, with_free_sizes(body)))
    for size in [(1, 1), (5, 4), (4, 7)]:
        x = rng.normal(size=(3, 2, *size)).astype("f4")
        assert_same(net.predict(x), run(path, x))


def test_matmul_and_add_become_one_linear_layer(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["b", "h"], ["y"])]
    (layer,) = onnx.load(written(tmp_path, model_of(nodes, w=WEIGHT, b=np.float32([1, 2, 3]))))
    assert isinstance(layer, nn.Linear)
    assert layer.bias.tolist() == [1, 2, 3]


def test_everything_unsupported_is_listed_in_one_error(tmp_path):
    nodes = [
        node("Softmax", ["x"], ["s"], "across", axis=0),
        node("Cos", ["x"], ["a"], "cos1"),
        node("Cos", ["a"], ["b"], "cos2"),
        node("Gemm", ["b", "w"], ["c"], "fc", transA=1),
        node("MaxPool", ["c"], ["d"], "pool", kernel_shape=[2, 2, 2]),
        node("Relu", ["d"], ["y"], "fused", domain="com.example"),
    ]
    with pytest.raises(FormatError) as raised:
        onnx.load(written(tmp_path, model_of(nodes, w=WEIGHT)))
    assert str(raised.value).splitlines()[1:] == [
        "  - Softmax: it works along the batch axis, which would mix rows (at 'across')",
        "  - the operator Cos (at 'cos1' and 1 more)",
        "  - the attribute transA=1 of Gemm (at 'fc')",
        "  - the attribute kernel_shape=[2, 2, 2] of MaxPool (at 'pool')",
        "  - the operator com.example.Relu (at 'fused')",
        "For inference, onnx.wrap runs any model that onnxruntime does.",
    ]


HUGE = np.int64([2**20, 2**20])
REFUSED = {
    "changes the batch axis": single("Reshape", np.int64([-1, 4])),
    "moves the batch axis": single("Transpose", perm=[1, 0, 2, 3]),
    "must fit within one row": single("Add", np.ones((2, 4), "f4"), shape=(2, 4)),
    "weights and settings must be constants": model_of([node("MatMul", ["x", "x"], ["y"])]),
    "only as the divisor": single("ReduceL2", np.int64([1])),
    "only its first output": model_of([node("Dropout", ["x"], ["z", "y"])]),
    "expected 4 features": single("MatMul", WEIGHT, shape=("N", 5)),
    "opset is 999": single("Relu", opset=999),
    "read before it is defined": model_of([node("Relu", ["y"], ["y"])]),
    "defined twice": model_of([node("Relu", ["x"], ["y"])] * 2),
    "alpha is not as ONNX defines it": single("LeakyRelu", alpha="much"),
    "over the limit of 4096": single("MaxPool", kernel_shape=[1, 1], pads=[10**6] * 4),
    "over the limit of 2\\^31 values": single("Relu", shape=("N", 2**20, 2**20)),
    "nodes are over the limit": model_of([node("Relu", ["x"], ["y"])] * 10_001),
    "more than 4 values for each": model_of([node("ConstantOfShape", ["s"], ["y"])], s=HUGE),
    "values for each of its bytes": model_of(
        [node("Add", ["a", "b"], ["y"])], a=np.ones((9000, 1), "f4"), b=np.ones(9000, "f4")
    ),
    "for each of its bytes": model_of(
        [node("Concat", [f"c{i}"] * 2, [f"c{i + 1}"], axis=0) for i in range(60)], c0=HUGE
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause_and_allocates_little(message, tmp_path):
    path = written(tmp_path, REFUSED[message])
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=message):
            onnx.load(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_huge_declared_image_is_traced_without_allocating(tmp_path):
    net = nn.Sequential(
        nn.Convolution(2, 32, 1, stride=4),
        nn.Convolution(32, 32, 3, padding=1),
        nn.Convolution(32, 32, 3, groups=32),
        nn.Deconvolution(32, 2, 2, 2),
        nn.AvgPool(2, rounding="ceil"),
        nn.Normalize(across_spatial=True),
    )
    tracemalloc.start()
    try:
        onnx.save(net, tmp_path / "net.onnx", input_shape=(2, 30_000, 30_000))
        assert len(onnx.load(tmp_path / "net.onnx")) == len(net)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_tensor_larger_than_its_data(tmp_path):
    model = single("MatMul", WEIGHT, shape=("N", 4))
    model.graph.initializer[0].dims[1] = 2**40
    with pytest.raises(FormatError, match="damaged"):
        onnx.load(written(tmp_path, model))


def test_limits_of_size_fields_and_nesting(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    with path.open("wb") as sparse:
        sparse.truncate(2**31)
    with pytest.raises(FormatError, match="limit of 2 GiB"):
        onnx.load(path)
    model = single("Relu")
    graph = model.graph
    for _ in range(25):
        graph = graph.node.add().attribute.add().g
    graph.name = "innermost"
    with pytest.raises(FormatError, match="nested more than 64 deep"):
        onnx.load(written(tmp_path, model))
    monkeypatch.setattr(guards, "MAX_FIELDS", 1000)
    path.write_bytes(b"\x42\x00" * 1001)
    with pytest.raises(FormatError, match="more than 1,000 protobuf fields"):
        onnx.load(path)


def test_external_data_beside_the_model(tmp_path, rng):
    net, path = nn.Linear(4, 3), tmp_path / "net.onnx"
    onnx.save(net, path, input_shape=(4,))
    onnx_package.save(
        onnx_package.load(path), path, save_as_external_data=True, location="w", size_threshold=0
    )
    assert (tmp_path / "w").stat().st_size >= 60
    x = rng.normal(size=(2, 4)).astype("f4")
    assert_same(onnx.load(path).predict(x), net.predict(x), 0)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../secret"}, "outside the model's folder"),
        ({"location": "{parent}/secret"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "absent"}, "no such file"),
        ({"location": "pipe"}, "no such file"),
        ({"location": "data", "offset": "8"}, "lacks its 48 bytes"),
        ({"location": "data", "offset": "-1"}, "lacks its 48 bytes"),
        ({"location": "data", "length": str(2**50)}, "lacks its 48 bytes"),
    ],
)
def test_external_data_elsewhere_or_cut_short(entries, message, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "secret", folder / "data"):
        path.write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")
    os.mkfifo(folder / "pipe")
    model = single("MatMul", WEIGHT, shape=("N", 4))
    stored = model.graph.initializer[0]
    stored.ClearField("raw_data")
    stored.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        stored.external_data.add(key=key, value=value.format(parent=tmp_path))
    with pytest.raises(FormatError, match=message):
        onnx.load(written(folder, model))


@pytest.fixture(scope="module")
def sound_file():
    net = nn.Sequential(
        nn.Convolution(1, 2, 2, padding=1),
        nn.BatchNorm(2, fuse_relu=True),
        nn.AvgPool(2, rounding="ceil"),
        nn.Permute((0, 2, 1)),
        nn.Flatten(),
        nn.Linear(8, 1),
        nn.Normalize(3, scale=2),
    )
    return serialize(net, (1, 2, 2))


def test_every_truncation_is_refused(sound_file, tmp_path):
    path = tmp_path / "cut.onnx"
    for length in range(0, len(sound_file), 7):
        path.write_bytes(sound_file[:length])
        with pytest.raises(FormatError, match=r"cut\.onnx"):
            onnx.load(path)


@settings(max_examples=500)
@given(seed=st.integers(0, 2**32))
def test_a_damaged_file_loads_or_is_refused(seed, sound_file, tmp_path):
    rng, content = np.random.default_rng(seed), np.frombuffer(sound_file, np.uint8).copy()
    content[rng.integers(len(content), size=rng.integers(1, 3))] = rng.integers(256)
    (tmp_path / "fuzzed.onnx").write_bytes(content.tobytes())
    with contextlib.suppress(FormatError):
        net = onnx.load(tmp_path / "fuzzed.onnx")
        assert net.clone() == net
