import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError, SparknormError, SparknormWarning
from sparknorm.formats import caffe
from sparknorm.formats.caffe.converters import CONVERTERS
from tests.formats.caffe.support import DATA, REPOSITORY, model_bytes, net_text, opencv

POOL = '"Pooling" top: "p" pooling_param { pool: MAX kernel_size: 3 }'
GAP = '"Pooling" top: "g" pooling_param { pool: AVE global_pooling: true }'
TANH = '"TanH" top: "t"'

# The layers, then the shapes of the last one's blobs.
CASES = [
    (
        [
            '"Convolution" convolution_param { num_output: 6 kernel_h: 3 kernel_w: 2 '
            "stride_h: 2 stride_w: 1 pad_h: 1 pad_w: 0 group: 2 }"
        ],
        [(6, 2, 3, 2), (6,)],
    ),
    (
        [
            '"Convolution" convolution_param { num_output: 3 kernel_size: 3 kernel_size: 1 '
            "dilation: 2 pad: 2 bias_term: false }"
        ],
        [(3, 4, 3, 1)],
    ),
    (
        [
            '"Deconvolution" '
            "convolution_param { num_output: 6 kernel_size: 4 stride: 2 pad: 1 group: 2 }"
        ],
        [(4, 3, 4, 4), (6,)],
    ),
    (['"InnerProduct" inner_product_param { num_output: 3 }'], [(3, 120), (3,)]),
    (['"InnerProduct" inner_product_param { num_output: 3 axis: 2 bias_term: false }'], [(3, 30)]),
    (['"Pooling" pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }'], []),
    (['"Pooling" pooling_param { pool: MAX kernel_size: 3 stride: 2 ceil_mode: false }'], []),
    (['"Pooling" pooling_param { pool: MAX global_pooling: true }'], []),
    (['"BatchNorm" batch_norm_param { eps: 0.1 }'], [(4,), (4,), (1,)]),
    (['"Scale" scale_param { bias_term: true }'], [(4,), (4,)]),
    (['"Scale" scale_param { axis: 2 }'], [(6,)]),
    (
        [
            GAP,
            '"Flatten" bottom: "g" top: "f"',
            '"Scale" bottom: "x" bottom: "f" scale_param { axis: 0 }',
        ],
        [],
    ),
    (['"Normalize" norm_param { across_spatial: true }'], [(1,)]),
    (['"Normalize" norm_param { across_spatial: false channel_shared: false eps: 0.1 }'], [(4,)]),
    (['"Power" power_param { power: 2 scale: 0.5 shift: 1 }'], []),
    (['"ReLU" relu_param { negative_slope: 0.1 }'], []),
    (['"PReLU"'], [(4,)]),
    (['"PReLU" prelu_param { channel_shared: true }'], [(1,)]),
    (['"Sigmoid" top: "s"', '"Log" bottom: "s"'], []),
    (['"LRN" lrn_param { local_size: 3 alpha: 0.5 }'], []),
    (['"LRN" lrn_param { local_size: 3 alpha: 2 beta: 0.6 norm_region: WITHIN_CHANNEL }'], []),
    (['"Dropout"'], []),
    ([TANH, '"Eltwise" bottom: "x" bottom: "t" eltwise_param { coeff: 2 coeff: -1 }'], []),
    ([TANH, '"Eltwise" bottom: "x" bottom: "t" eltwise_param { operation: PROD }'], []),
    ([TANH, '"Eltwise" bottom: "x" bottom: "t" eltwise_param { operation: MAX }'], []),
    ([TANH, '"Concat" bottom: "x" bottom: "t" concat_param { axis: -1 }'], []),
    (['"Slice" top: "a" top: "b" slice_param { axis: 2 slice_point: 2 }'], []),
    (['"Slice" top: "a" top: "b"', '"Concat" bottom: "b" bottom: "a"'], []),
    (['"Split" top: "a" top: "b"', '"Eltwise" bottom: "b" bottom: "a"'], []),
    ([POOL, '"Crop" bottom: "x" bottom: "p" crop_param { axis: 2 offset: 1 offset: 2 }'], []),
    (['"Flatten" flatten_param { axis: 1 end_axis: 2 }'], []),
    (['"Reshape" reshape_param { shape { dim: 0 dim: 0 dim: -1 dim: 3 } }'], []),
    (['"Reshape" reshape_param { shape { dim: -1 dim: 120 } }'], []),
    (['"Reshape" reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }'], []),
    (['"Permute" permute_param { order: 0 order: 2 order: 3 order: 1 }'], []),
    (['"Softmax" softmax_param { axis: 2 }'], []),
]


@pytest.mark.parametrize(("layers", "shapes"), CASES, ids=[c[0][-1].split('"')[1] for c in CASES])
def test_layer_agrees_with_opencv(layers, shapes, write, rng):
    blobs = {f"l{len(layers) - 1}": [rng.uniform(0.1, 1, shape) for shape in shapes]}
    files = write(net_text(*layers)), write(model_bytes(blobs))
    x = rng.normal(size=(2, 4, 6, 5)).astype("f4")
    y = caffe.load(*files).predict(x)
    ours = y.values() if isinstance(y, dict) else [y]
    for got, expected in zip(ours, opencv(*files, {"x": x}, tops=len(ours)), strict=True):
        assert got.shape == expected.shape
        assert_allclose(got, expected, atol=1e-5)


def test_the_manual_lists_every_layer():
    manual = (REPOSITORY / "docs/caffe.md").read_text()
    table = "".join(line for line in manual.splitlines() if line.startswith("|"))
    assert [kind for kind in CONVERTERS if not re.search(rf"\b{kind}\b", table)] == []


def test_pooling_reproduces_caffes_grid(write):
    with np.load(DATA / "pool_grid.caffe.npz") as grid:
        keys = [key for key in grid if not key.startswith("x_")]
        for key in keys:
            method, size, kernel, stride, pad = key.split("_")
            x = grid["x" + key.removeprefix(method)]
            layer = f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}"
            text = net_text(f'"Pooling" pooling_param {{ {layer} }}', shape=x.shape)
            y = caffe.load(write(text)).predict(x)
            assert y.shape == grid[key].shape
            # Caffe leaves garbage in a window that starts outside the image.
            n = -(-(int(size) + int(pad)) // int(stride))
            assert_allclose(y[..., :n, :n], grid[key][..., :n, :n], atol=1e-6)
    assert len(keys) > 50


def test_settings_that_opencv_lacks(write, rng):
    x = rng.uniform(1, 2, (2, 3))

    def run(layer, *blobs):
        files = write(net_text(layer, shape=(2, 3))), write(model_bytes({"l0": blobs}))
        return caffe.load(*files).predict(x)

    weight = np.arange(6.0).reshape(3, 2)
    transposed = '"InnerProduct" inner_product_param { num_output: 2 transpose: true }'
    assert_allclose(run(transposed, weight, [0, 1]), x @ weight + [0, 1])
    assert_allclose(run('"Log" log_param { base: 10 scale: 2 shift: 1 }'), np.log10(2 * x + 1))
    assert_allclose(run('"LRN" lrn_param { local_size: 1 k: 2 }'), x / (2 + x * x) ** 0.75)
    assert_allclose(
        run('"Normalization2" normalization2_param { esp: 0.5 }', [3]),
        3 * x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 0.5),
    )
    floor = '"Pooling" pooling_param { kernel_size: 3 stride: 2 round_mode: FLOOR }'
    assert caffe.load(write(net_text(floor)))["l0"].rounding == "floor"
    assert caffe.load(write(net_text('"Power" power_param { scale: 2 }')))["l0"] == nn.MulConstant(
        2, name="l0"
    )


def test_outputs_by_blob_or_layer_and_in_place_layers(write):
    text = net_text(
        '"Power" top: "x" power_param { shift: 1 }',
        '"Power" top: "a" power_param { scale: 2 }',
        '"ReLU" bottom: "a" top: "a"',
        '"Mystery" bottom: "a"',
    )
    y = caffe.load(write(text), outputs=["l0", "l1", "a", "l2"]).predict(np.array([[-3.0, 1]]))
    expected = {"l0": [[-2, 2]], "l1": [[-4, 4]], "a": [[0, 4]], "l2": [[0, 4]]}
    assert {name: value.tolist() for name, value in y.items()} == expected
    with pytest.raises(
        ConfigError, match="no blob or layer 'l22' in phase TEST; did you mean 'l2'"
    ):
        caffe.load(write(text), outputs="l22")


def test_phases_stages_and_levels(write):
    rules = {
        "always": "",
        "train": "include { phase: TRAIN }",
        "not_train": "exclude { phase: TRAIN }",
        "run": "include { phase: RUN } include { stage: 'absent' }",
        "staged": "include { stage: 'deploy' min_level: 2 }",
        "too_high": "include { min_level: 3 }",
        "unstaged": "include { not_stage: 'deploy' }",
    }
    layers = [f'"ReLU" top: "{top}" {rule}' for top, rule in rules.items()]
    path = write("state { stage: 'deploy' level: 2 }\n" + net_text(*layers))
    nets = {phase: caffe.load(path, phase=phase) for phase in ("TRAIN", "TEST", "RUN")}
    assert {phase: (net.is_training, *net.output_names) for phase, net in nets.items()} == {
        "TRAIN": (True, "always", "train", "staged"),
        "TEST": (False, "always", "not_train", "staged"),
        "RUN": (False, "always", "not_train", "run", "staged"),
    }


def test_labels_and_losses_are_left_out():
    path = DATA / "fmnist_bn_train.prototxt"
    net = caffe.load(path, phase="TRAIN")
    assert (net.inputs, net.output_names) == (("data",), ("fc",))
    assert net["conv1"].multipliers == {"bias": (2, 0)}
    assert caffe.input_shape(path) == (1, 28, 28)
    with pytest.raises(FormatError, match="SoftmaxWithLoss 'loss' needs labels"):
        caffe.load(path, outputs="loss")


def test_v1_layers(write):
    v1 = """layers { name: "fc" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 1 blobs_lr: 2
        weight_decay: 0 inner_product_param { num_output: 2 } }
        layers { name: "r" type: RELU bottom: "y" top: "y" }"""
    net = caffe.load(write('input: "x" input_dim: [1, 3, 1, 1]\n' + v1))
    assert net["fc"].multipliers == {"weight": (1, 0), "bias": (2, 1)}
    assert net["r"] == nn.ReLU(name="r").evaluate()


def test_a_data_layer_needs_a_shape_or_weights(write):
    path = write(
        'layer { type: "Data" top: "x" top: "label" transform_param { scale: 0.5 } }\n'
        'layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" '
        "inner_product_param { num_output: 2 bias_term: false } }"
    )
    assert caffe.input_shape(path) is None
    with pytest.raises(ConfigError, match="2:1: InnerProduct 'fc' needs the shape of its input"):
        caffe.load(path)
    with pytest.warns(SparknormWarning, match=r"apply its transforms .*scale: 0\.5"):
        assert caffe.load(path, input_shape=(3, 2))["fc"].in_features == 6
    with pytest.warns(SparknormWarning):
        net = caffe.load(path, write(model_bytes({"fc": [np.ones((2, 6))]})))
    assert_array_equal(net.predict(np.ones((1, 3, 2))), [[6, 6]])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (
            '"MemoryData" memory_data_param { batch_size: 1 channels: 2 height: 3 width: 4 }',
            (2, 3, 4),
        ),
        ('"DummyData" dummy_data_param { shape { dim: 1 dim: 5 } }', (5,)),
        ('"ImageData" image_data_param { new_height: 8 new_width: 9 is_color: false }', (1, 8, 9)),
        ('"ImageData" transform_param { crop_size: 7 }', (3, 7, 7)),
        ('"ImageData"', None),
    ],
)
def test_shapes_that_data_layers_declare(layer, shape, write):
    assert caffe.input_shape(write(f'layer {{ top: "x" type: {layer} }}')) == shape


def test_shared_weights_are_one_module(write):
    def layer(top, outputs=2):
        return (
            f'"InnerProduct" top: "{top}" param {{ name: "w" }} param {{ name: "b" }} '
            f"inner_product_param {{ num_output: {outputs} }}"
        )

    net = caffe.load(write(net_text(layer("a"), layer("b"), shape=(1, 3))))
    assert net[0] is net[1]
    with pytest.raises(FormatError, match="'l1': it shares 'w' with Linear 'l0'"):
        caffe.load(write(net_text(layer("a"), layer("b", 3), shape=(1, 3))))


def test_one_error_lists_all_unsupported_layers(write):
    text = net_text(
        '"Python" top: "a"',
        '"Convolution" bottom: "a" top: "b" convolution_param { num_output: 1 kernel_size: 1 }',
        '"Pooling" bottom: "b" top: "c" pooling_param { pool: STOCHASTIC }',
        '"Concat" bottom: "c" top: "d" concat_param { axis: 0 }',
        '"Reshape" reshape_param { shape { dim: -1 dim: 2 } }',
    )
    with pytest.raises(FormatError, match="choose outputs before them") as caught:
        caffe.load(write(text))
    assert re.findall(r":(\d):1: (\w+) ", str(caught.value)) == [
        ("2", "Python"),
        ("4", "Pooling"),
        ("5", "Concat"),
        ("6", "Reshape"),
    ]


def test_one_error_lists_all_unknown_fields(write):
    text = net_text(
        '"Convolution" top: "c" param { lr_mul: 1 } convolution_param { num_output: 1 '
        "kernel_size: 1 strid: 2 weight_filler { stdev: 1 } }",
        '"ReLU" bottom: "c" relu_params { negative_slope: 1 }',
    )
    with pytest.raises(FormatError) as caught:
        caffe.load(write(text))
    assert re.findall(r"field '(\w+)' .* did you mean '(\w+)'", str(caught.value)) == [
        ("lr_mul", "lr_mult"),
        ("strid", "stride"),
        ("stdev", "std"),
        ("relu_params", "relu_param"),
    ]


def convolution(settings):
    return net_text(f'"Convolution" convolution_param {{\n{settings} }}')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1:1: the net has no layers"),
        ("base_lr: 1", "1:1: this is a solver"),
        ("layers { layer { } }", "1:1: the V0 format"),
        ("layer { }\nlayers { }", "2:1: a net cannot mix"),
        (net_text('"ReLU"') + "layr { }", "3:1: unknown or unsupported field 'layr'"),
        (net_text('"ReLU" bottom: "z"'), "reads 'z', which no layer before it writes"),
        (net_text('"ReLU" include { phse: TRAIN }'), "did you mean 'phase'"),
        (net_text('"Crop"'), "cannot have 1 bottoms"),
        (net_text('"Dropout" phase: TRAIN'), "a phase of its own"),
        (
            convolution("num_output: 1 kernal_size: 3"),
            "3:15: convolution_param lacks kernel_size but",
        ),
        (convolution("num_output: 1.5"), "3:1: num_output must be an integer"),
        (convolution("num_output: 1 num_output: 2"), "3:15: num_output is given more than once"),
        (convolution("num_output: 3 kernel_size: 1 group: 3"), "3 groups do not divide 4 inputs"),
        (convolution("num_output: 1 kernel_size: 7"), "2:1: Convolution 'l0': a window of 7x7"),
        (convolution("num_output: 2000000000 kernel_size: 99"), "at most 268,435,456 weights"),
        (convolution("num_output: 1 kernel_size: 1 pad: 1000000"), "2,147,483,647 values in a row"),
        (net_text('"BatchNorm"', shape=(1, 2_000_000_000)), "at most 268,435,456 weights"),
        (net_text('"ReLU"', shape=(1,) * 99), "at most 32 axes"),
        (net_text(f'"Reshape" reshape_param {{ shape {{ dim: {[9] * 99} }} }}'), "at most 32 axes"),
    ],
    ids=range(19),
)
def test_bad_nets(text, message, write):
    with pytest.raises(FormatError, match=re.escape(message)):
        caffe.load(write(text))


TOKEN = re.compile(r'"[^"]*"|[{}:]|[^\s{}:"]+')
ODD = [
    "0",
    "-1",
    "-7",
    "3",
    "1e30",
    "2147483647",
    "true",
    '"x"',
    '""',
    "{ }",
    "",
    '"Slice"',
    "axis",
]


@settings(max_examples=300)
@given(st.sampled_from(CASES), st.data())
def test_edited_nets_load_or_are_refused(write, case, data):
    tokens = TOKEN.findall(net_text(*case[0]))
    values = [i for i in range(1, len(tokens)) if tokens[i - 1] == ":"]
    for place in data.draw(st.lists(st.sampled_from(values), min_size=1, max_size=2)):
        tokens[place] = data.draw(st.sampled_from(ODD))
    path = write(" ".join(tokens))
    try:
        net = caffe.load(path)
    except SparknormError:
        return
    assert net.output_names
