"""ResNet-18 over a column of 3x224x224 tensors."""

from functools import partial

import numpy as np
from numpy.testing import assert_allclose
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import data
from benchmarks.harness import OURS, Result, interleaved
from benchmarks.resnet18 import build
from sparknorm.ml import ModuleTransformer

IMAGES = 384
SHAPE = [3, 224, 224]


def inference(spark, scratch):
    def columns(rng, rows):
        return {"x": rng.standard_normal((rows, *SHAPE), np.float32)}

    df, net = spark.read.parquet(data.write(scratch / "images", IMAGES, columns, 16)), build()
    net.save(path := scratch / "resnet18.safetensors")

    def make_predict():
        import torch

        import sparknorm
        from benchmarks.torch_resnet import ResNet18, tuned

        model = tuned(ResNet18(sparknorm.load(path)))

        def predict(x):
            with torch.inference_mode():
                return model(torch.from_numpy(x)).numpy()

        return predict

    udf = predict_batch_udf(
        make_predict, return_type=ArrayType(FloatType()), batch_size=8, input_tensor_shapes=[SHAPE]
    )
    stage = ModuleTransformer(module=net, inputCol="x", outputCol="y", inputShape=SHAPE)
    frames = {
        OURS: stage.transform(df),
        "predict_batch_udf with torch": df.withColumn("y", udf("x")),
        "sparknorm with onnxruntime": stage.copy().setEngine("onnxruntime").transform(df),
    }
    expected = data.first_rows(frames["predict_batch_udf with torch"], "y")
    for frame in frames.values():
        assert_allclose(data.first_rows(frame, "y"), expected, atol=1e-5 * np.abs(expected).max())
    contestants = {name: partial(data.drain, frame.select("y")) for name, frame in frames.items()}
    seconds = interleaved(contestants | {"scan": partial(data.drain, df.select("x"))}, 3)
    yield Result(
        f"ResNet-18 inference, {IMAGES} images",
        seconds,
        {"predict_batch_udf with torch": 1.5},
        "scan",
    )
