"""`sparknorm.pretrained`: on a tiny folder made here, and against the models' own libraries."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, FormatError, SparknormWarning
from sparknorm.foreign.features import gives_features
from tests.formats.tiny_models import image_folder, rewrite, text_folder, vectors

TEXTS = ["a good film", "", "bad", "a bad film", "film " * 700, "Schöne Grüße 🙂 <s>", "bad"]


@pytest.mark.parametrize(
    ("mode", "pool"),
    [
        ("mean_tokens", lambda x: x.mean(0)),
        ("cls_token", lambda x: x[0]),
        ("lasttoken", lambda x: x[-1]),
        ("max_tokens", lambda x: x.max(0)),
        ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
        ("weightedmean_tokens", lambda x: np.average(x, 0, np.arange(len(x)) + 1)),
    ],
)
def test_the_folder_says_how_to_truncate_and_pool(mode, pool, tmp_path):
    folder = text_folder(tmp_path, ["Pooling", "Dense"])
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    rewrite(folder / "2_Dense/config.json", in_features=4, out_features=3, bias=False)
    weight = np.eye(3, 4, dtype="f4") / 2
    safetensors.numpy.save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    sparknorm.pretrained(folder).save(tmp_path / "net.safetensors")
    net = sparknorm.load(tmp_path / "net.safetensors")
    wanted = [np.tanh(weight @ pool(vectors(text))) for text in TEXTS]
    np.testing.assert_allclose(y := net.predict(TEXTS), wanted, atol=1e-6)
    assert np.array_equal(y, [net.predict([text])[0] for text in TEXTS])
    assert net.predict([]).shape == (0, 3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: rewrite(f / "config.json", architectures=["GPT2LMHeadModel"]),
            "GPT2LMHeadModel",
        ),
        (lambda f: (f / "modules.json").write_text('[{"type": "my.Own", "path": ""}]'), "my.Own"),
        (lambda f: (f / "onnx/model.onnx").rename(f / "pytorch_model.bin"), "never opened"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not JSON"),
    ],
)
def test_what_is_not_supported_is_named(damage, message, tmp_path):
    damage(folder := text_folder(tmp_path))
    with pytest.raises(FormatError, match=message):
        sparknorm.pretrained(folder)


def test_a_wrapped_text_model_of_0_2_predicts_as_it_did_and_never_learns():
    net = sparknorm.load(Path(__file__).parents[1] / "data" / "wrapped_text.safetensors")
    assert net.fingerprint().startswith("9c65fbd1db7fda12")
    wanted = [np.tanh(vectors(text).mean(0)[:3] / 2) for text in TEXTS]
    np.testing.assert_allclose(net.predict(TEXTS), wanted, atol=1e-6)
    options = {"criterion": nn.MSE(), "optimizer": optim.SGD(0.1)}
    with pytest.raises(ConfigError, match="nothing to train"):
        optim.fit(net, TEXTS, wanted, **options)
    with pytest.raises(ConfigError, match="was unfrozen"):
        optim.fit(net.unfreeze().clone(), TEXTS, wanted, **options)


def photographs():
    """As JPEG files: a wide one, and a tall one whose odd sizes show how a crop is rounded."""
    from sklearn.datasets import load_sample_images

    wide, flower = load_sample_images().images
    for pixels in (wide, flower[:407, 150:463]):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        yield file.getvalue()


def test_an_image_folder_brings_its_preprocessing_and_names(tmp_path):
    net, files = sparknorm.pretrained(image_folder(tmp_path)), list(photographs())
    small = [np.asarray(Image.open(io.BytesIO(f)).resize((8, 8), Image.BILINEAR)) for f in files]
    colours = np.sin(np.stack(small) / 255 * 2 - 1).mean((1, 2))
    assert net.class_names == ("red", "green", "blue")
    np.testing.assert_allclose(net.predict(files), 4 * colours, atol=1e-5)
    np.testing.assert_allclose(sparknorm.without_head(net).predict(files), colours, atol=1e-5)


def test_features_are_told_from_class_scores(tmp_path):
    classifier = sparknorm.pretrained(folder := image_folder(tmp_path))
    rewrite(folder / "config.json", architectures=["ViTModel"])
    pooled = nn.Sequential(nn.Convolution(3, 2, 1), nn.ReLU(), nn.GlobalAvgPool(keepdims=False))
    dense = [nn.Sequential(nn.Linear(2, 2), act(), nn.Linear(2, 2)) for act in (nn.ReLU, nn.Tanh)]
    classifiers = [classifier, nn.Sequential(pooled, nn.Linear(2, 2)), *dense]
    trunks = [sparknorm.pretrained(folder), sparknorm.pretrained(text_folder(tmp_path))]
    for trunk in (*trunks, *map(sparknorm.without_head, classifiers)):
        trunk.save(tmp_path / "trunk.safetensors")
        assert gives_features(sparknorm.load(tmp_path / "trunk.safetensors"))
        assert gives_features(nn.Sequential(trunk, nn.LayerNorm(None)))
        assert not gives_features(nn.Sequential(trunk, nn.Linear(None, 2)))
    assert not any(map(gives_features, [*classifiers, pooled]))


def assert_close(name, ours, theirs):
    print(f"{name}: largest difference {np.abs(ours - np.asarray(theirs)).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "FacebookAI/roberta-base",
    ],
)
def test_embeddings_match_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    net = sparknorm.pretrained(name)
    assert_close(
        name, y := net.predict(TEXTS), SentenceTransformer(name).encode(TEXTS, batch_size=1)
    )
    assert np.array_equal(y[:4], [net.predict([text])[0] for text in TEXTS[:4]])


@pytest.mark.slow
def test_a_repositorys_own_onnx_files():
    texts = TEXTS[:4]
    theirs = sparknorm.pretrained("sentence-transformers/all-MiniLM-L6-v2").predict(texts)
    ours = sparknorm.pretrained("Xenova/all-MiniLM-L6-v2").predict(texts)
    assert_close("Xenova", ours / np.linalg.norm(ours, axis=1, keepdims=True), theirs)
    with pytest.warns(SparknormWarning, match="mixes the rows"):
        net = sparknorm.pretrained("Xenova/all-MiniLM-L6-v2", file="onnx/model_quantized.onnx")
    assert np.array_equal(net.predict(texts), [net.predict([text])[0] for text in texts])


@pytest.mark.slow
def test_a_text_classifier_matches_transformers():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    tokenizer, net = AutoTokenizer.from_pretrained(name), sparknorm.pretrained(name)
    theirs = [model(**tokenizer(t, truncation=True, return_tensors="pt")).logits[0] for t in TEXTS]
    assert_close(name, net.predict(TEXTS), theirs)
    assert net.class_names == ("NEGATIVE", "POSITIVE")
    assert sparknorm.without_head(net).predict(TEXTS[:1]).shape == (1, 768)


@pytest.mark.slow
def test_a_cross_encoder_matches_sentence_transformers():
    from sentence_transformers import CrossEncoder

    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", (TEXTS, TEXTS[::-1])
    theirs = CrossEncoder(name).predict(list(zip(*pairs, strict=True)), batch_size=1)
    assert_close(name, sparknorm.pretrained(name).predict(pairs)[:, 0], theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small"]
)
def test_an_image_model_matches_transformers(name):
    from transformers import AutoModel, AutoModelForImageClassification
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    net, files = sparknorm.pretrained(name), list(photographs())
    kind = AutoModelForImageClassification if net.class_names else AutoModel
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor([Image.open(io.BytesIO(file)) for file in files], return_tensors="pt")
    y = kind.from_pretrained(name).requires_grad_(False)(**pixels)
    assert_close(name, net.predict(files), y.logits if net.class_names else y.pooler_output)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k"])
def test_an_image_model_matches_timm(name):
    timm = pytest.importorskip("timm", exc_type=(ImportError, RuntimeError))
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    net, files = sparknorm.pretrained(name), list(photographs())
    theirs = [model(transform(Image.open(io.BytesIO(file)))[None])[0] for file in files]
    assert_close(name, net.predict(files), theirs)
    assert net.class_names[985] == "daisy"
    assert any(isinstance(layer, sparknorm.nn.BatchNorm) for layer in net.modules().values())
