"""Models from Hugging Face on Spark, against UDFs around their own libraries. It downloads."""

import io
import platform
import re
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from PIL import Image
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.functions import pandas_udf
from pyspark.sql.types import ArrayType, FloatType

import sparknorm
from benchmarks import data
from benchmarks.harness import OURS, Result, interleaved
from sparknorm import nn
from sparknorm.ml import ModuleTransformer

MINILM, MINILM_AS_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TEXTS, ROUNDS = 1024, 3
FLOATS = ArrayType(FloatType())
WITH_LIBRARY = "pandas UDF with sentence-transformers"
WITH_PADDING = "predict_batch_udf with padded onnxruntime batches"
WRAPPED = "sparknorm, wrapping the ONNX file"
WITH_DYNAMIC_INT8 = f"{WITH_LIBRARY}, torch's dynamic int8"
WITH_ONNX_INT8 = f"{WITH_LIBRARY}, its ONNX int8 back end"
WITH_TORCH = "predict_batch_udf with torch"


def sentences(rng, count):
    """Drawn from the prose of Python's language reference, which comes with Python."""
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    found = {s for p in paragraphs for s in re.split(r"(?<=[.?!]) (?=[A-Z])", p)}
    prose = sorted(s for s in found if re.fullmatch(r"[A-Z][^|=>]{10,}\.", s))
    return {"text": rng.choice(np.array(prose, object), count)}


def photographs(rng, count):
    """JPEG files of about 500 x 375 pixels, cut from scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    photos, files = load_sample_images().images, np.empty(count, object)
    for row in range(count):
        top, left = rng.integers(50), rng.integers(140)
        cut = photos[row % 2][top : top + 375, left : left + 500]
        Image.fromarray(cut).save(file := io.BytesIO(), "JPEG", quality=90)
        files[row] = file.getvalue()
    return {"content": files}


def _table(spark, folder, rows, columns):
    """One partition for each core, which gives every contestant its largest batches."""
    return spark.read.parquet(data.write(folder, rows, columns)).coalesce(2)


def _compared(work, frames, targets, tolerance=1e-4):
    expected = data.first_rows(frames[OURS], "y")
    for name in targets:
        assert_allclose(data.first_rows(frames[name], "y"), expected, rtol=0, atol=tolerance)
    contestants = {name: partial(data.drain, frame.select("y")) for name, frame in frames.items()}
    return Result(work, interleaved(contestants, ROUNDS), targets)


@cache
def _sentence_transformer(kind):
    import torch
    from sentence_transformers import SentenceTransformer

    if kind == WITH_ONNX_INT8:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        loading = {"file_name": "onnx/model_quantized.onnx", "session_options": options}
        return SentenceTransformer(MINILM_AS_ONNX, backend="onnx", model_kwargs=loading)
    model = SentenceTransformer(MINILM, device="cpu")
    if kind == WITH_DYNAMIC_INT8:
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    return model


def _with_library(df, kind):
    def encode(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        model = _sentence_transformer(kind)
        for texts in batches:  # `encode` sorts by length, and pads batches of 32.
            yield pd.Series(list(model.encode(texts.tolist(), normalize_embeddings=True)))

    return df.withColumn("y", pandas_udf(encode, FLOATS)("text"))


def _padded_onnxruntime():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM_AS_ONNX, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = hf_hub_download(MINILM_AS_ONNX, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def predict(texts):
        encodings = tokenizer.encode_batch(texts.tolist())
        ids, mask = np.array([(e.ids, e.attention_mask) for e in encodings]).transpose(1, 0, 2)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        total = (session.run(None, feeds)[0] * mask[..., None].astype("f4")).sum(axis=1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return predict


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return found[1] if found else platform.machine()


def embeddings(spark, scratch):
    from sparknorm.kernels.jit.int8 import PRODUCT

    df = _table(spark, scratch / "sentences", TEXTS, sentences)

    def ours(module):
        return ModuleTransformer(module=module, inputCol="text", outputCol="y").transform(df)

    wrapped = sparknorm.pretrained(MINILM_AS_ONNX, file="onnx/model.onnx")
    peers = {
        WRAPPED: ours(nn.Sequential(wrapped, nn.ClampedNormalize())),
        WITH_LIBRARY: _with_library(df, WITH_LIBRARY),
    }
    padded = predict_batch_udf(_padded_onnxruntime, return_type=FLOATS, batch_size=32)
    frames = {OURS: ours(sparknorm.pretrained(MINILM)), **peers}
    frames[WITH_PADDING] = df.withColumn("y", padded("text"))
    work = f"MiniLM embeddings, {TEXTS:,} sentences"
    yield _compared(work, frames, {WRAPPED: 1, WITH_LIBRARY: 1.5, WITH_PADDING: 2.5})

    quantized = [WITH_DYNAMIC_INT8, *([WITH_ONNX_INT8] if find_spec("optimum") else [])]
    frames = {OURS: ours(sparknorm.pretrained(MINILM, precision="int8")), **peers}
    frames |= {kind: _with_library(df, kind) for kind in quantized}
    targets = {WRAPPED: 2.5 if "vpdpbusd" in PRODUCT else 1.5}
    result = _compared(f"{work}, int8", frames, targets, tolerance=0.02)
    result.notes.append(f"{_processor()}, {PRODUCT}")
    yield result


def _torch_classifier(name, is_convolutional):
    import torch
    from transformers import AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    from benchmarks.torch_resnet import tuned

    processor = AutoImageProcessor.from_pretrained(name, backend="pil")

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForImageClassification.from_pretrained(name)

        def forward(self, x):
            if is_convolutional:
                x = x.contiguous(memory_format=torch.channels_last)
            return self.model(x).logits

    model = tuned(Logits()) if is_convolutional else Logits().eval()

    def predict(files):
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        with torch.inference_mode():
            return model(processor(images, return_tensors="pt")["pixel_values"]).numpy()

    return predict


def _classifying(spark, folder, title, name, count, is_convolutional):
    df = _table(spark, folder, count, photographs)
    stage = ModuleTransformer(module=sparknorm.pretrained(name), inputCol="content", outputCol="y")
    make_predict = partial(_torch_classifier, name, is_convolutional)
    udf = predict_batch_udf(make_predict, return_type=FLOATS, batch_size=8)
    frames = {OURS: stage.transform(df), WITH_TORCH: df.withColumn("y", udf("content"))}
    yield _compared(f"{title}, {count} JPEG files", frames, {WITH_TORCH: 1.3})


def vit(spark, scratch):
    return _classifying(
        spark, scratch / "vit", "ViT-B/16", "google/vit-base-patch16-224", 32, False
    )


def resnet50(spark, scratch):
    return _classifying(spark, scratch / "resnet50", "ResNet-50", "microsoft/resnet-50", 96, True)
