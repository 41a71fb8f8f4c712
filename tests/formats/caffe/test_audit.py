import json

import pytest

from sparknorm import nn
from sparknorm.formats import caffe
from tests.formats.caffe.support import net_text, public

TEXT = net_text(
    '"Convolution" name: "stem/conv" param { } param { lr_mult: 2 decay_mult: 0 } '
    "convolution_param { num_output: 8 kernel_h: 3 kernel_w: 5 stride: 2 pad: 1 }",
    '"BatchNorm" name: "bn" bottom: "y" batch_norm_param { moving_average_fraction: 0.9 }',
    '"Scale" name: "scale" bottom: "y" scale_param { bias_term: true }',
    '"ReLU" name: "relu" bottom: "y"',
    '"Pooling" name: "pool" bottom: "y" '
    "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }",
    '"Normalize" name: "norm" bottom: "y" norm_param { across_spatial: false }',
    '"InnerProduct" name: "fc" bottom: "y" inner_product_param { num_output: 2 }',
    '"SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss"',
)


def convolution(outputs=8, **changes):
    options = {"kernel_size": (3, 5), "stride": 2, "padding": 1} | changes
    return nn.Convolution(4, outputs, **options).set_multipliers(
        "bias" if changes.get("bias", True) else "weight",
        **({"lr_mult": 2, "decay_mult": 0} if changes.get("bias", True) else {}),
    )


def pool(kind=nn.AvgPool, **changes):
    return kind(**{"kernel_size": 3, "stride": 2, "padding": 1, "rounding": "caffe"} | changes)


def normalize(**changes):
    return nn.Normalize(**{"scale": 1} | changes)


def port(**changes):
    layers = {
        "stem_conv": convolution(),
        "bn": nn.BatchNorm(8, affine=False),
        "scale": nn.Scale(8),
        "relu": nn.ReLU(),
        "pool": pool(),
        "norm": normalize(),
        "fc": nn.Linear(8, 2),
    } | changes
    net = nn.Sequential()
    for name, layer in layers.items():
        if layer is not None:
            net.add(layer.clone())[-1].name = name
    return net


def brief(report):
    return [(f.severity, f.layer, f.field, f.expected, f.actual) for f in report.findings]


def test_a_faithful_port_passes(write):
    report = caffe.audit(port(), write(TEXT))
    assert (report.ok, report.findings, report.checked) == (True, (), 7)
    fused = port(bn=nn.BatchNorm(8, fuse_relu=True), scale=None, relu=None)
    assert caffe.audit(fused, write(TEXT)).findings == ()


PLANTED = [
    ("stem_conv", convolution(kernel_size=(5, 3)), "kernel_size", (3, 5), (5, 3)),
    ("stem_conv", convolution(stride=(2, 1)), "stride", (2, 2), (2, 1)),
    ("stem_conv", convolution(padding=0), "pad", (1, 1), (0, 0)),
    ("stem_conv", convolution(padding=(1, 1, 2, 1)), "pad", (1, 1), (1, 1, 2, 1)),
    ("stem_conv", convolution(dilation=2), "dilation", (1, 1), (2, 2)),
    ("stem_conv", convolution(6), "num_output", 8, 6),
    ("stem_conv", convolution(groups=2), "group", 1, 2),
    ("stem_conv", convolution(bias=False), "bias_term", True, False),
    ("stem_conv", convolution().set_multipliers("weight", lr_mult=3), "weight.lr_mult", 1, 3),
    ("stem_conv", convolution().set_multipliers("weight", decay_mult=0), "weight.decay_mult", 1, 0),
    ("stem_conv", convolution().set_multipliers("bias", decay_mult=0), "bias.lr_mult", 2, 1),
    ("stem_conv", convolution().set_multipliers("bias", lr_mult=2), "bias.decay_mult", 0, 1),
    ("pool", pool(kernel_size=2), "kernel_size", (3, 3), (2, 2)),
    ("pool", pool(stride=3), "stride", (2, 2), (3, 3)),
    ("pool", pool(padding=0), "pad", (1, 1), (0, 0)),
    ("pool", pool(rounding="floor"), "rounding", "caffe", "floor"),
    ("pool", pool(count_include_pad=False), "count_include_pad", True, False),
    ("pool", pool(nn.MaxPool), "pool", "AVE", "MAX"),
    ("pool", nn.GlobalAvgPool(), "global_pooling", False, True),
    ("bn", nn.BatchNorm(8, 1e-3, affine=False), "eps", 1e-5, 1e-3),
    ("bn", nn.BatchNorm(8, momentum=0.9, affine=False), "momentum", 0.1, 0.9),
    ("bn", nn.BatchNorm(8, affine=False, use_global_stats=True), "use_global_stats", None, True),
    ("bn", nn.BatchNorm(8), "scale_bias", False, True),
    ("bn", nn.BatchNorm(8, affine=False, fuse_relu=True), "fuse_relu", False, True),
    ("scale", nn.Scale(8).set_multipliers("weight", lr_mult=0), "weight.lr_mult", 1, 0),
    ("scale", nn.Scale(8, bias=False), "bias_term", True, False),
    ("relu", nn.LeakyReLU(0.1), "negative_slope", 0, 0.1),
    ("relu", nn.Sigmoid(), "type", "ReLU", "Sigmoid"),
    ("relu", None, "layer", "ReLU", "missing"),
    ("norm", normalize(eps=1e-6), "eps", 1e-10, 1e-6),
    ("norm", normalize(across_spatial=True), "across_spatial", False, True),
    ("norm", normalize(scale=[1] * 8), "channel_shared", True, False),
    ("norm", normalize(p=1), "p", 2, 1),
    ("norm", normalize().freeze(), "weight.lr_mult", 1, 0),
    ("fc", nn.Linear(8, 3), "num_output", 2, 3),
    ("fc", nn.Linear(8, 2).set_multipliers("bias", decay_mult=0), "bias.decay_mult", 1, 0),
]


@pytest.mark.parametrize(
    ("name", "layer", "field", "expected", "actual"), PLANTED, ids=range(len(PLANTED))
)
def test_each_planted_mismatch_is_caught(name, layer, field, expected, actual, write):
    report = caffe.audit(port(**{name: layer}), write(TEXT))
    severity = "warning" if field in ("pad", "rounding") else "error"
    assert brief(report) == [(severity, name.replace("_", "/"), field, expected, actual)]
    assert report.ok == (severity == "warning")


def test_a_scale_within_batch_norm_is_checked_too(write):
    net = port(bn=nn.BatchNorm(8).set_multipliers("bias", lr_mult=5), scale=None)
    assert brief(caffe.audit(net, write(TEXT))) == [("error", "scale", "bias.lr_mult", 1, 5)]


def test_everything_is_reported_as_a_table_and_as_json(write):
    path = write(TEXT)
    report = caffe.audit(port(stem_conv=convolution(padding=0), fc=None), path)
    assert str(report).splitlines() == [
        "severity  layer      field  prototxt      model",
        "warning   stem/conv  pad    (1, 1)        (0, 0)",
        "error     fc         layer  InnerProduct  missing",
        "layers checked: 7, ignored: 0; errors: 1, warnings: 1",
    ]
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (data["ok"], len(data["findings"])) == (False, 2)
    assert data["findings"][0] == {
        "severity": "warning",
        "layer": "stem/conv",
        "field": "pad",
        "expected": [1, 1],
        "actual": [0, 0],
        "message": f"{path}:2:1: Convolution 'stem/conv': pad is (1, 1) in the prototxt, "
        "but (0, 0) in the model",
    }


def test_renaming_and_ignoring(write):
    net, path = port(fc=None, relu=None, norm=None, head=nn.Linear(8, 2)), write(TEXT)
    assert [f.layer for f in caffe.audit(net, path).findings] == ["relu", "norm", "fc"]
    report = caffe.audit(net, path, rename={"fc": "head"}, ignore_types=["ReLU"], ignore_names="n*")
    assert (report.findings, report.checked, report.ignored) == ((), 5, 2)


def test_what_cannot_be_compared_is_a_warning(write):
    path = write(net_text('"Python"', '"ReLU" relu_param { slope: 1 }'))
    net = nn.Sequential(nn.Tanh(name="l0"), nn.ReLU(name="l1"))
    assert [finding[:3] for finding in brief(caffe.audit(net, path))] == [
        ("warning", "l0", "type"),
        ("warning", "l1", "slope"),
    ]


def resnet50_trunk():
    """ResNet-50 as R-FCN trains it, built without the prototxt. Only the names are Caffe's."""
    net = nn.Sequential()

    def unit(names, inputs, outputs, kernel, stride=1, dilation=1, frozen=False):
        pad, bias = kernel // 2 * dilation, names[0] == "conv1"
        layer = nn.Convolution(
            inputs, outputs, kernel, stride, pad, dilation, bias=bias, weight_init=0, name=names[0]
        )
        net.add(layer.freeze() if frozen else layer)
        net.add(nn.BatchNorm(outputs, momentum=0.001, name=names[1]).freeze())

    unit(("conv1", "bn_conv1"), 3, 64, 7, 2, frozen=True)
    net.add(nn.ReLU(name="conv1_relu")).add(nn.MaxPool(3, 2, rounding="ceil", name="pool1"))
    inputs = 64
    for stage, blocks in zip((2, 3, 4, 5), ("abc", "abcd", "abcdef", "abc"), strict=True):
        width = 16 << stage
        for block in blocks:
            stride = 2 if block == "a" and stage in (3, 4) else 1
            branches = {
                "1": (inputs, 4 * width, 1, stride),
                "2a": (inputs, width, 1, stride),
                "2b": (width, width, 3, 1, 2 if stage == 5 else 1),
                "2c": (width, 4 * width, 1),
            }
            for branch, sizes in list(branches.items())[block != "a" :]:
                names = [f"{kind}{stage}{block}_branch{branch}" for kind in ("res", "bn")]
                unit(names, *sizes, frozen=stage == 2)
                if branch in ("2a", "2b"):
                    net.add(nn.ReLU(name=f"{names[0]}_relu"))
            net.add(nn.Add(name=f"res{stage}{block}")).add(nn.ReLU(name=f"res{stage}{block}_relu"))
            inputs = 4 * width
    return net


@pytest.mark.parametrize("name", ["rfcn_mcn_train_agnostic", "rfcn_resnet50_train_ohem"])
def test_rfcn_against_a_resnet_trunk(name):
    path, trunk = public(f"nets/{name}.prototxt"), resnet50_trunk()
    head = {
        "ignore_types": ["Python", "PSROIPooling", "BoxAnnotatorOHEM"],
        "ignore_names": ["rpn_*", "rfcn_*", "conv_new_1*", "ave_*", "per_roi_*"],
    }
    report = caffe.audit(trunk, path, **head)
    assert (brief(report), report.checked) == ([], 225)
    trunk["res5b_branch2b"].dilation = 1
    trunk["bn4c_branch2a"].eps = 1e-3
    assert brief(caffe.audit(trunk, path, **head)) == [
        ("error", "bn4c_branch2a", "eps", 1e-5, 1e-3),
        ("error", "res5b_branch2b", "dilation", (2, 2), (1, 1)),
    ]
    assert ("error", "proposal", "layer", "Python", "missing") in brief(caffe.audit(trunk, path))
