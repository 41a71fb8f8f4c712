"""Sample files, OpenCV as a second reader, and a caffemodel encoder independent of ours."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from sparknorm import nn

REPOSITORY = Path(__file__).parents[3]
DATA = REPOSITORY / "tests/data/caffe"
PUBLIC = REPOSITORY.parent / "shared/public/caffe"

RECORDINGS = [
    "lenet_mnist.caffe",
    "lenet_mnist.opencv",
    "mtcnn_det1.caffe",
    "mtcnn_det1.opencv",
    "mtcnn_det2.caffe",
    "mtcnn_det2.opencv",
    "retinaface.opencv",
    "yufacedetect_v1.opencv",
]


def public(name):
    if not PUBLIC.is_dir():
        pytest.skip("needs other people's Caffe files in ../shared/public/caffe")
    return PUBLIC / name


def model_files(model):
    return public(f"models/{model}.prototxt"), public(f"models/{model}.caffemodel")


def recording(name):
    """The model's two files, an input, and the outputs by name in our layout."""
    with np.load(public(f"models/{name}.npz")) as arrays:
        outputs = {key.split(":")[1]: arrays[key] for key in arrays if ":" in key}
        if "detection_out" in outputs:
            outputs["detection_out"] = repadded(outputs["detection_out"][0])
        return model_files(name.split(".")[0]), arrays["input"], outputs


def repadded(detections):
    """OpenCV pads with rows of 0, and sorts by score only if it has to drop boxes."""
    order = np.argsort(-detections[..., 2:3], axis=-2, kind="stable")
    detections = np.take_along_axis(detections, order, axis=-2)
    return np.where(detections.any(axis=-1, keepdims=True), detections, -1)


def by_name(net, output):
    return output if isinstance(output, dict) else {net.output_names[0]: output}


def opencv(prototxt, caffemodel, inputs, layers=None, tops=1):
    """The first top of each named layer, or else the first `tops` of the last."""
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(caffemodel or ""))
    for name, x in inputs.items():
        net.setInput(x, name)
    if layers is None:
        return net.forwardAndRetrieve([net.getLayerNames()[-1]])[0][:tops]
    return net.forward(layers)


def shaken(net, rng):
    """With every array off its initial value, at a scale that keeps deep nets finite."""
    for module in net.modules().values():
        if isinstance(module, nn.BatchNorm):
            module.running_mean = rng.normal(0, 0.1, module.num_features)
            module.running_var = rng.uniform(1, 3, module.num_features)
    for array in net.parameters().values():
        spread = (array.size / len(array)) ** -0.5
        noise = rng.standard_normal(array.shape, np.float32)
        array[...] = noise * spread if array.ndim > 1 else 0.5 + 0.2 * noise
    return net


def net_text(*layers, shape=(2, 4, 6, 5)):
    """Each layer is the text after `type:`. It reads x and writes y unless it says otherwise."""
    dims = " ".join(f"dim: {size}" for size in shape)
    lines = [f'input: "x" input_shape {{ {dims} }}' if shape else 'input: "x"']
    for index, layer in enumerate(layers):
        name = "" if "name:" in layer.split("{")[0] else f'name: "l{index}" '
        wires = ("" if "bottom:" in layer else ' bottom: "x"') + (
            "" if "top:" in layer else ' top: "y"'
        )
        lines.append(f"layer {{ {name}type: {layer}{wires} }}")
    return "\n".join(lines) + "\n"


def varint(value):
    head, rest = value & 0x7F, value >> 7
    return bytes([head | 0x80]) + varint(rest) if rest else bytes([head])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob(values, form="float", shape=None):
    values = np.asarray(values, np.float64)
    shape = values.shape if shape is None else shape
    header = field(7, field(1, b"".join(map(varint, shape))))
    if form == "legacy":
        header = b"".join(field(i, n) for i, n in enumerate((1, 1, 1, *shape)[-4:], 1))
    if form == "double":
        return header + field(8, values.astype("<f8").tobytes())
    if form == "unpacked":
        return header + b"".join(b"\x2d" + value.tobytes() for value in values.astype("<f4").flat)
    if form.startswith("raw"):
        kind, dtype = {"raw64": (0, "<f8"), "raw32": (1, "<f4"), "raw16": (2, "<f2")}[form]
        return header + field(10, kind) + field(12, values.astype(dtype).tobytes())
    return field(5, values.astype("<f4").tobytes()) + header


def model_bytes(layers, form="float", v1=False):
    """`layers` has the blobs of each layer: arrays, or bytes from `blob`."""
    net, name_field, blob_field = (2, 4, 6) if v1 else (100, 1, 7)
    content = field(1, b"net")
    for name, blobs in layers.items():
        parts = [field(blob_field, b if isinstance(b, bytes) else blob(b, form)) for b in blobs]
        content += field(net, field(name_field, name.encode()) + b"".join(parts))
    return content


def with_mycaffe_trailer(content):
    version, offset = b"1.0".ljust(32, b"\0"), len(content).to_bytes(8, "little")
    return content + bytes(256) + b"mycaffe.ai" + version + offset + b"mycaffe.ai"
