"""Unit-length ResNet-18 embeddings for a folder of images, computed on Spark.

    python examples/resnet_embeddings.py IMAGES OUTPUT [--refit]

Needs huggingface_hub. See docs/resnet.md.
"""

import argparse
from pathlib import Path

import safetensors.numpy
from huggingface_hub import hf_hub_download
from resnet18 import build

from sparknorm.ml import ModuleTransformer
from sparknorm.spark import ImageOptions, fit_statistics, read_images
from sparknorm.spark.local import start_spark

REPOSITORY = "timm/resnet18.a1_in1k"

# The model's config.json: the central 95% of the shorter side, and ImageNet's colour statistics.
IMAGE = ImageOptions(
    size=(224, 224),
    resize_shorter=235,
    interpolation="bicubic",
    mean=tuple(255 * mean for mean in (0.485, 0.456, 0.406)),
    scale=tuple(1 / (255 * deviation) for deviation in (0.229, 0.224, 0.225)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path, help="a folder; files that are not images are skipped")
    parser.add_argument("output", type=Path, help="a new folder for the embeddings and the model")
    parser.add_argument("--refit", action="store_true", help="fit batch norm to these images")
    parser.add_argument("--master", default="local[*]")
    arguments = parser.parse_args()
    if not arguments.images.is_dir():
        parser.error(f"{arguments.images} is not a folder")
    if arguments.output.exists():
        parser.error(f"{arguments.output} already exists")

    weights = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    net = build(weights, embeddings=True)

    with start_spark(arguments.master) as spark:
        images = read_images(spark, str(arguments.images))
        if arguments.refit:
            # One pass for each depth of batch norm, so keep the files in memory.
            net = fit_statistics(net, images.cache(), "content", image=IMAGE, handle_invalid="skip")
        embedder = ModuleTransformer(
            module=net,
            inputCol="content",
            image=IMAGE,
            outputCol="embedding",
            outputType="array<float>",
            handleInvalid="skip",
        )
        embeddings = embedder.transform(images).select("path", "embedding")
        embeddings.write.parquet((arguments.output / "embeddings").resolve().as_uri())
    net.save(arguments.output / "model.safetensors")


if __name__ == "__main__":
    main()
