"""Each setting of a repository is followed as its own library follows it, or refused by name."""

import io
import json
import shutil
import string

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import sparknorm
from sparknorm.errors import FormatError
from tests.formats.onnx.models import model_of, node
from tests.formats.tiny_models import image_folder, rewrite, text_folder, vectors

LONG = "a good film a bad film a film"
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
TOKENIZER, PROCESSOR = "tokenizer_config.json", "preprocessor_config.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def folder(tmp_path):
    """An embedder that gives the mean of its tokens' vectors, through every kind of settings."""
    made = text_folder(tmp_path, ["Pooling", "Dense"])
    rewrite(made / POOLING, pooling_mode="mean")
    rewrite(made / DENSE, activation_function="torch.nn.modules.linear.Identity")
    rewrite(made / MODEL, prompts={"task": "bad "})
    weights = {"linear.weight": np.eye(4, dtype="f4")}
    safetensors.numpy.save_file(weights, made / "2_Dense/model.safetensors")
    return made


@pytest.mark.parametrize(
    ("file", "settings", "read"),
    [
        (TRANSFORMER, {"max_seq_length": 4}, "a good"),
        ("sentence_roberta_config.json", {"max_seq_length": 4}, "a good"),
        (TRANSFORMER, {"max_seq_length": 5, "tokenizer_args": {"model_max_length": 3}}, "a"),
        (TRANSFORMER, {"processor_kwargs": {"model_max_length": 3}}, "a"),
        (TRANSFORMER, {"max_seq_length": 5, "processing_kwargs": {"text": {"max_length": 3}}}, "a"),
        (TRANSFORMER, {"modality_config": {"text": FORWARD}, "model_args": {}}, "a good film a"),
        (TOKENIZER, {"truncation_side": "left"}, "bad film a film"),
        (TOKENIZER, {"max_len": 4}, "a good"),
        (TOKENIZER, {"chat_template": "unused, given modules.json"}, "a good film a"),
        (MODEL, {"default_prompt_name": "task"}, "bad a good film"),
        ("config.json", {"max_position_embeddings": None}, LONG),
    ],
)
def test_a_setting_decides_which_tokens_are_read(file, settings, read, folder):
    rewrite(folder / file, **settings)
    wanted = vectors(read, longest=99).mean(0)
    np.testing.assert_allclose(sparknorm.pretrained(folder).predict([LONG])[0], wanted, atol=1e-6)


def test_the_tokenizers_file_may_say_on_which_side_to_truncate(folder):
    truncation = {"direction": "Left", "max_length": 99, "strategy": "LongestFirst", "stride": 0}
    rewrite(folder / "tokenizer.json", truncation=truncation)
    wanted = vectors("bad film a film").mean(0)
    np.testing.assert_allclose(sparknorm.pretrained(folder).predict([LONG])[0], wanted, atol=1e-6)


def test_texts_are_lowered_and_embeddings_are_cut_short(folder):
    rewrite(folder / TRANSFORMER, do_lower_case=True)
    rewrite(folder / MODEL, truncate_dim=3)
    (found,) = sparknorm.pretrained(folder).predict(["A GOOD Film"])
    np.testing.assert_allclose(found, vectors("a good film").mean(0)[:3], atol=1e-6)


def test_a_cross_encoder_of_pooling_and_dense_takes_pairs(folder):
    rewrite(folder / MODEL, model_type="CrossEncoder")
    rewrite(folder / DENSE, module_output_name="scores")
    weights = {"linear.weight": np.ones((1, 4), "f4")}
    safetensors.numpy.save_file(weights, folder / "2_Dense/model.safetensors")
    score = vectors("good [SEP] film").mean(0).sum()
    found = sparknorm.pretrained(folder).predict((["good"], ["film"]))
    np.testing.assert_allclose(found, [[1 / (1 + np.exp(-score))]], atol=1e-6)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (MODEL, "model_type", "SparseEncoder"),
        (MODEL, "default_prompt_name", "unheard of"),
        (MODEL, "of_a_later_release", False),
        (TRANSFORMER, "transformer_task", "fill-mask"),
        (TRANSFORMER, "modality_config", {"text": FORWARD | {"method_output_name": "other"}}),
        (TRANSFORMER, "processing_kwargs", {"text": {"add_special_tokens": False}}),
        (TRANSFORMER, "processing_kwargs", {"common": {"max_length": 3}}),
        (TRANSFORMER, "tokenizer_args", {"do_lower_case": True}),
        (TRANSFORMER, "config_args", {"num_hidden_layers": 1}),
        (TRANSFORMER, "model_kwargs", {"variant": "fp16"}),
        (TRANSFORMER, "tokenizer_name_or_path", "another"),
        (TOKENIZER, "split_special_tokens", True),
        (TOKENIZER, "auto_map", {"AutoTokenizer": ["own.Tokenizer", None]}),
        (DENSE, "module_input_name", "token_embeddings"),
        (DENSE, "use_residual", True),
        (POOLING, "pooling_mode_median", True),
    ],
)
def test_another_setting_is_refused_by_name(file, key, value, folder):
    rewrite(folder / file, **{key: value})
    with pytest.raises(FormatError, match=f"{key}.* {file}"):
        sparknorm.pretrained(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({TRANSFORMER: {"modality_config": {"text": FORWARD, "message": FORWARD}}}, "chat templ"),
        ({MODEL: {"default_prompt_name": "task"}, POOLING: {"include_prompt": False}}, "include_p"),
        ({DENSE: {"activation_function": "own.ReLU"}}, "own.ReLU"),
        ({"adapter_config.json": {"r": 8}}, "adapter_config.json"),
        ({"modules.json": None}, "lacks modules.json"),
        ({DENSE: None}, f"lacks {DENSE}"),
        (
            {"modules.json": None, MODEL: None, POOLING: None, TOKENIZER: {"chat_template": "x"}},
            "chat template",
        ),
    ],
)
def test_files_that_cannot_be_followed_are_refused(files, message, folder):
    for file, settings in files.items():
        if settings is None:
            (folder / file).unlink()
        else:
            rewrite(folder / file, **settings)
    with pytest.raises(FormatError, match=message):
        sparknorm.pretrained(folder)


def test_labels_must_be_numbered_from_zero(tmp_path):
    rewrite(image_folder(tmp_path) / "config.json", id2label={"1": "a", "2": "b", "3": "c"})
    with pytest.raises(FormatError, match="id2label"):
        sparknorm.pretrained(tmp_path / "image_model")


def picture():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return pixels / 255 * 2 - 1, file.getvalue()


def test_a_bare_image_model_is_pooled_as_its_type_asks(tmp_path):
    folder, (pixels, file) = image_folder(tmp_path), picture()
    model = model_of([node("Sin", ["x"], ["y"])], shape=("N", 3, 8, 8))
    (folder / "onnx/model.onnx").write_bytes(model.SerializeToString())
    rewrite(folder / "config.json", architectures=["PoolFormerModel"], model_type="poolformer")
    rewrite(folder / "config.json", problem_type="multi_label_classification")
    (found,) = sparknorm.pretrained(folder).predict([file])
    np.testing.assert_allclose(found, np.sin(pixels).mean((0, 1)), atol=1e-6)
    rewrite(folder / "config.json", model_type="hiera")
    with pytest.raises(FormatError, match="hiera gives no pooler_output"):
        sparknorm.pretrained(folder)


def test_a_timm_models_settings_are_followed_or_refused(tmp_path):
    folder = image_folder(tmp_path)
    settings = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1.0}
    config = {"architecture": "tiny", "label_names": {"1": "b", "0": "a", "2": "c"}}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}))
    assert sparknorm.pretrained(folder).class_names == ("a", "b", "c")
    rewrite(folder / "config.json", pretrained_cfg=settings | {"label_offset": 1})
    with pytest.raises(FormatError, match="label_offset"):
        sparknorm.pretrained(folder)


def test_offline_a_snapshot_counts_only_if_it_is_known_to_be_whole(
    folder, tmp_path, monkeypatch, capfd
):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cache, commit = tmp_path / "hub/models--some--model", "a" * 40
    snapshot = shutil.copytree(folder, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    with pytest.raises(FormatError, match="may lack files"):
        sparknorm.pretrained("some/model")
    files = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
    write_tree_cache(str(cache), commit, dict.fromkeys(files, TreeCacheEntry(1, commit)))
    assert sparknorm.pretrained("some/model") == sparknorm.pretrained(folder)
    assert sparknorm.pretrained("some/model", revision=commit) == sparknorm.pretrained(folder)
    assert capfd.readouterr().err == ""
    (snapshot / "modules.json").unlink()
    with pytest.raises(FormatError, match=r"modules\.json"):
        sparknorm.pretrained("some/model")


def saved_with_tokenizer(model, folder):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    model.eval().requires_grad_(False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(**tokenizer(text, return_tensors="pt", return_token_type_ids=False))


SMALL = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def letters(count):
    return " ".join(np.random.default_rng(0).choice(list(string.ascii_lowercase), count))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ModernBert", {"cls_token_id": 2, "sep_token_id": 3}),
        ("Gemma3Text", {"sliding_window": 64, "head_dim": 8, "num_key_value_heads": 1}),
    ],
)
def test_an_export_keeps_a_sliding_window(family, options, tmp_path):
    import transformers

    config = getattr(transformers, f"{family}Config")(**SMALL, **options, initializer_range=0.3)
    theirs = saved_with_tokenizer(getattr(transformers, f"{family}Model")(config), tmp_path / "m")
    net = sparknorm.pretrained(tmp_path / "m", pooling="lasttoken")
    for text in map(letters, (0, 20, 300, 2500)):
        np.testing.assert_allclose(net.predict([text]), theirs(text)[0][:, -1], atol=1e-3)


@pytest.mark.slow
def test_an_export_that_is_wrong_for_some_lengths_is_refused(tmp_path):
    import transformers

    sizes = {"block_size": 4, "num_random_blocks": 1, "max_position_embeddings": 128}
    config = transformers.BigBirdConfig(**SMALL, **sizes, sep_token_id=3, initializer_range=0.3)
    saved_with_tokenizer(transformers.BigBirdModel(config), tmp_path / "m")
    with pytest.raises(FormatError, match="differs from PyTorch's"):
        sparknorm.pretrained(tmp_path / "m")


@pytest.mark.slow
def test_a_regression_model_takes_one_text_and_gives_its_number(tmp_path):
    import transformers

    config = transformers.BertConfig(**SMALL, num_labels=1, problem_type="regression")
    theirs = saved_with_tokenizer(
        transformers.BertForSequenceClassification(config), tmp_path / "m"
    )
    found = sparknorm.pretrained(tmp_path / "m").predict(["a b c"])
    np.testing.assert_allclose(found, theirs("a b c").logits, atol=1e-6)
    for key in ("auto_map", "quantization_config", "transformers_weights"):
        rewrite(shutil.copytree(tmp_path / "m", tmp_path / key) / "config.json", **{key: {"a": 1}})
        with pytest.raises(FormatError, match=f"{key} = "):
            sparknorm.pretrained(tmp_path / key)


@pytest.mark.slow
def test_transformers_is_asked_where_the_settings_go_beyond_the_files(tmp_path):
    from tokenizers import Tokenizer, normalizers

    folder = text_folder(tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    rewrite(folder / TOKENIZER, tokenizer_class="BertTokenizer", do_lower_case=True)
    (found,) = sparknorm.pretrained(folder).predict(["GOOD"])
    np.testing.assert_allclose(found, vectors("good").mean(0), atol=1e-6)

    folder = image_folder(tmp_path)
    rewrite(folder / PROCESSOR, image_processor_type="DeiTImageProcessor", crop_size=4)
    assert sparknorm.pretrained(folder)[0].options.size == (4, 4)
    rewrite(folder / PROCESSOR, do_pad=True, pad_size={"height": 9, "width": 9})
    with pytest.raises(FormatError, match="preprocessing of DeiTImageProcessor"):
        sparknorm.pretrained(folder)
