"""Folders laid out as Hugging Face's repositories are, with models small enough to do by hand."""

import json

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.formats.onnx.models import model_of, node

WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "good", "bad", "film"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype("f4")


def rewrite(path, **changes):
    """Set keys in a JSON file, which is made if need be."""
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def vectors(text, longest=6):
    """What the model of `text_folder` gives for each token of a text."""
    words = ["[CLS]", *text.split()[: longest - 2], "[SEP]"]
    return np.cos(TABLE[[WORDS.index(word if word in WORDS else "[UNK]") for word in words]])


def _folder(folder, model, **settings):
    (folder / "onnx").mkdir(parents=True)
    (folder / "onnx/model.onnx").write_bytes(model.SerializeToString())
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def text_folder(parent, steps=()):
    """Gives cos(TABLE[id]) for each token, and reads up to 6 of them."""
    graph = helper.make_graph(
        [node("Gather", ["table", "input_ids"], ["found"]), node("Cos", ["found"], ["hidden"])],
        "tiny",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["N", "L"])
            for name in ("input_ids", "attention_mask")
        ],
        [helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["N", "L", "D"])],
        [numpy_helper.from_array(TABLE, "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_padding(length=128)
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{i}_{kind}" if i else ""}
        for i, kind in enumerate(["Transformer", *steps])
    ]
    folder = _folder(
        parent / "text_model",
        model,
        config={"architectures": ["BertModel"], "max_position_embeddings": 6},
        tokenizer=json.loads(tokenizer.to_str()),
        modules=modules,
    )
    for entry in modules[1:]:
        (folder / entry["path"]).mkdir()
    return folder


def image_folder(parent):
    """Scores red, green and blue by how much an image has of each."""
    nodes = [
        node("Sin", ["x"], ["bent"]),
        node("GlobalAveragePool", ["bent"], ["pooled"]),
        node("Flatten", ["pooled"], ["colours"]),
        node("MatMul", ["colours", "w"], ["y"]),
    ]
    return _folder(
        parent / "image_model",
        model_of(nodes, shape=("N", "C", "H", "W"), w=4 * np.eye(3, dtype="f4")),
        config={
            "architectures": ["ViTForImageClassification"],
            "id2label": {"2": "blue", "0": "red", "1": "green"},
        },
        preprocessor_config={
            "image_processor_type": "ViTImageProcessor",
            "size": {"height": 8, "width": 8},
            "resample": 2,
            "rescale_factor": 1 / 255,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    )
