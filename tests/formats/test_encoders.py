"""The BERT family on our own kernels, against transformers, on tiny models with random weights."""

import json
import shutil
import string
import sys
from collections import UserDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, pre_tokenizers

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, FormatError, InvalidRowsError, ShapeError
from sparknorm.foreign.features import gives_features
from tests.formats.tiny_models import rewrite

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
transformers = pytest.importorskip("transformers")

FAMILIES = ["Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet"]
LONG = " ".join(np.random.default_rng(0).choice(list(string.ascii_lowercase), 300))
TEXTS = ["a b c", "", LONG, " Grüße,  你好 мир 🙂 ", "a <pad> b [PAD] c"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def tokenizer_of(family):
    letters = list(string.ascii_lowercase + "你мир")
    if family == "XLMRoberta":
        vocab = [(word, -1.0) for word in [*SPECIAL, "▁", *letters]]
        return transformers.XLMRobertaTokenizer(vocab=vocab)
    words = {
        "Roberta": [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())],
        "MPNet": [*SPECIAL, "[UNK]", *letters],
    }.get(family, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters])
    return getattr(transformers, f"{family}Tokenizer")(vocab={w: i for i, w in enumerate(words)})


def saved(folder, family="Bert", task="Model", dtype=torch.float32, **options):
    """Write a model, and return a function that runs it on a text or a pair."""
    tokenizer = tokenizer_of(family)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"hidden_dim" if family == "DistilBert" else "intermediate_size": 40}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), max_position_embeddings=140, **sizes, **options
    )
    model = getattr(transformers, family + task)(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for values in model.parameters():
        values.add_(torch.randn_like(values), alpha=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size="9KB" if family == "Roberta" else "1GB")
    tokenizer.save_pretrained(folder)
    model.float()
    limit = {"truncation": True, "max_length": 140 if family.endswith("Bert") else 138}
    return lambda *texts: model(**tokenizer(*([t] for t in texts), **limit, return_tensors="pt"))[
        0
    ][0]


@pytest.fixture
def pretrained(monkeypatch):
    """`sparknorm.pretrained` where none of the other libraries is installed."""

    def load(folder, **options):
        with monkeypatch.context() as patch:
            for name in ("torch", "transformers", "onnx", "onnxruntime"):
                patch.setitem(sys.modules, name, None)
            return sparknorm.pretrained(folder, **options)

    return load


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_match_transformers(family, pretrained, tmp_path):
    theirs = saved(tmp_path, family, dtype=torch.bfloat16 if family == "Bert" else torch.float32)
    net = pretrained(tmp_path, pooling=["mean", "max", "lasttoken"])
    wanted = [torch.cat([y.mean(0), y.amax(0), y[-1]]) for y in map(theirs, TEXTS)]
    np.testing.assert_allclose(net.predict(TEXTS), wanted, atol=2e-5)
    assert gives_features(net)


@pytest.mark.parametrize("family", FAMILIES)
def test_classifiers_and_cross_encoders_match_transformers(family, pretrained, tmp_path):
    act = {"activation": "relu"} if family == "DistilBert" else {"hidden_act": "gelu_new"}
    theirs = saved(tmp_path, family, "ForSequenceClassification", num_labels=3, **act)
    net = pretrained(tmp_path)
    np.testing.assert_allclose(net.predict(TEXTS), [*map(theirs, TEXTS)], atol=2e-5)
    pairs = TEXTS, TEXTS[::-1]
    found = pretrained(tmp_path, pairs=True).predict(pairs)
    np.testing.assert_allclose(found, [*map(theirs, *pairs)], atol=2e-5)
    trunk = sparknorm.without_head(net)
    assert trunk.predict(TEXTS).shape == (5, 24)
    assert (gives_features(net), gives_features(trunk)) == (False, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokenizer_has_the_steps_of_its_class_and_not_of_its_file(family, pretrained, tmp_path):
    saved(tmp_path, family)
    steps = {"normalizer": {"type": "NFD"}, "pre_tokenizer": {"type": "Whitespace"}}
    rewrite(tmp_path / "tokenizer.json", post_processor=None, **steps)
    ours = Tokenizer.from_buffer(pretrained(tmp_path).tokenizer.tobytes())
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    for texts in [("A b",), (TEXTS[3], "É c")]:
        found, wanted = ours.encode(*texts), theirs.encode(*texts)
        assert (found.ids, found.type_ids) == (wanted.ids, wanted.type_ids)


def test_a_dense_module_may_be_in_bfloat16(bert, pretrained, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "dense")
    kinds = {"": "Transformer", "1": "Pooling", "2": "Dense"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    for name, settings in {"1": {"pooling_mode": "mean"}, "2": {"bias": False}}.items():
        (folder / name).mkdir()
        rewrite(folder / name / "config.json", **settings)
    weight = torch.randn(3, 24).bfloat16()
    safetensors_torch.save_file({"linear.weight": weight}, folder / "2/model.safetensors")
    wanted = np.tanh(pretrained(bert).predict(TEXTS) @ weight.float().numpy().T)
    np.testing.assert_allclose(pretrained(folder).predict(TEXTS), wanted, atol=1e-5)


def test_relative_positions_are_not_exported_as_absolute_ones(bert, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "relative")
    rewrite(folder / "config.json", position_embedding_type="relative_key")
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights["encoder.layer.0.attention.self.distance_embedding.weight"] = np.ones((279, 8), "f4")
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(FormatError, match="position_embedding_type"):
        sparknorm.pretrained(folder)


def test_old_names_of_weights_and_a_bare_vocabulary_are_read(bert, pretrained, tmp_path):
    folder = shutil.copytree(bert, tmp_path / "old")
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    weights = {"bert." + k.replace("Norm.weight", "Norm.gamma"): v for k, v in weights.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    vocab = tokenizer_of("Bert").get_vocab()
    (folder / "vocab.txt").write_text("\n".join(sorted(vocab, key=vocab.get)) + "\n", "utf-8")
    (folder / "tokenizer.json").unlink()
    pairs = TEXTS, TEXTS[::-1]
    found, wanted = (pretrained(f, pairs=True).predict(pairs) for f in (folder, bert))
    assert np.array_equal(found, wanted)
    del weights["bert.encoder.layer.1.output.dense.bias"]
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    with pytest.raises(FormatError, match=r"lack encoder\.layer\.1\.output\.dense\.bias"):
        pretrained(folder)


@pytest.mark.parametrize(
    "setting", [{"is_decoder": True}, {"hidden_act": "silu"}, {"model_type": "electra"}]
)
def test_another_architecture_is_not_taken_for_bert(setting, bert, pretrained, tmp_path):
    rewrite(shutil.copytree(bert, tmp_path / "other") / "config.json", **setting)
    with pytest.raises(ConfigError, match="needs transformers"):
        pretrained(tmp_path / "other")
    with pytest.raises(ConfigError, match=f"int8.* {next(iter(setting))} = "):
        pretrained(tmp_path / "other", precision="int8")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_text_has_the_same_bits_alone_and_after_saving(precision, bert, tmp_path):
    net = sparknorm.pretrained(bert, precision=precision)
    net.save(tmp_path / "net.safetensors")
    y, loaded = net.predict(TEXTS * 3), sparknorm.load(tmp_path / "net.safetensors")
    assert np.array_equal(y, [loaded.predict([text])[0] for text in TEXTS] * 3)
    np.testing.assert_allclose(y[:5], sparknorm.pretrained(bert).predict(TEXTS), atol=0.1)
    assert net.predict([]).shape == (0, 24)


def test_a_column_of_texts_is_read_from_any_container(bert):
    net, columns = sparknorm.pretrained(bert), {"ticket": TEXTS}
    frames = pd.DataFrame(columns), pa.table(columns), pa.record_batch(columns)
    for x in (*frames, pa.array(TEXTS), pa.chunked_array([TEXTS]), np.array(TEXTS)[:, None]):
        assert np.array_equal(net.predict(x), net.predict(TEXTS))
    with pytest.raises(ShapeError, match="one column of text, got 2"):
        net.predict(pd.DataFrame({"a": TEXTS, "b": TEXTS}))
    with pytest.raises(ShapeError, match="got a mapping"):
        net.predict(UserDict(columns))
    with pytest.raises(InvalidRowsError, match="row 1 holds a text with a surrogate"):
        net.predict(["🙂", "a\ud800b"])


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_a_list_of_pairs_has_a_pair_in_each_row(count, bert):
    net = sparknorm.pretrained(bert, pairs=True)
    firsts, seconds = ["a", "b c", "d"][:count], ["e f", "g", ""][:count]
    wanted = net.predict({"text": firsts, "text_pair": seconds})
    assert np.array_equal(net.predict(list(zip(firsts, seconds, strict=True))), wanted)
    assert np.array_equal(net.predict((firsts, seconds)), wanted)


def test_a_compiled_model_keeps_its_bits_from_call_to_call(bert):
    net = sparknorm.pretrained(bert)
    compiled = net.compile()
    assert np.array_equal([compiled(["a b"])[0] for _ in range(3)], net.predict(["a b"] * 3))


def fitted(embedder, texts=None, **options):
    texts = [LONG[i : i + 2 + i % 9] for i in range(40)] if texts is None else texts
    sparknorm.seed(0)
    net, labels = nn.Sequential(embedder, nn.Linear(None, 2)), np.arange(40) % 2
    options |= {"optimizer": optim.Adam(), "criterion": nn.CrossEntropy(), "max_epochs": 2}
    return optim.fit(net, texts, labels, batch_size=16, **options).module


def test_a_model_is_frozen_until_it_is_unfrozen_and_then_trains_alike_on_any_workers(bert):
    embedder = sparknorm.pretrained(bert)
    assert fitted(embedder)[0] == embedder
    alone, shared = (fitted(embedder.unfreeze(), num_workers=count) for count in (1, 3))
    assert alone == shared
    before, after = embedder.parameters(), alone[0].parameters()
    assert not [name for name in before if np.array_equal(before[name], after[name])]


def test_an_int8_model_serves_a_head_or_a_table_but_cannot_be_trained(bert):
    embedder = sparknorm.pretrained(bert, precision="int8")
    assert fitted(embedder)[0] == embedder
    table = pd.DataFrame({"ticket": list(LONG[:80:2]), "y": np.arange(40) % 2})
    for each in (embedder, sparknorm.pretrained(bert)):
        net = nn.Sequential(nn.TableEncoder({"ticket": each}), nn.Linear(None, 2))
        assert len(sparknorm.fit(table, "y", module=net, max_epochs=1).predict(table)) == 40
    with pytest.raises(ConfigError, match="int8 model cannot be trained"):
        embedder.unfreeze()
    with pytest.raises(ConfigError, match="Int8Linear was unfrozen"):
        fitted(nn.Sequential(embedder).unfreeze())


def test_without_an_optimizer_an_encoder_learns_at_a_low_rate_and_its_head_at_a_high_one(bert):
    table = pd.DataFrame({"ticket": list(LONG[:80:2]), "y": np.arange(40) % 2})

    def tuned(head_multiplier=1, **options):
        head = nn.Linear(24, 2, weight_init=0).set_multipliers(lr_mult=head_multiplier)
        net = nn.Sequential(sparknorm.pretrained(bert).unfreeze(), head)
        head.bias = np.zeros(2, np.float32)
        return sparknorm.fit(table, "y", module=net, features_col="ticket", **options).module

    schedule = optim.Cosine(warmup=0.5, unit="epoch")
    recipe = {"optimizer": optim.Adam(1.5e-4, schedule=schedule), "batch_size": 32, "max_epochs": 4}
    assert tuned() == tuned(10, **recipe).set_multipliers(lr_mult=1)
    assert tuned(3) == tuned(3, **recipe)
    assert tuned(learning_rate=1.5e-4) == tuned(**recipe)
