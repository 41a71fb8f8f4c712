"""Classifiers and embedders of images, from transformers and from timm."""

import importlib
import io
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign import DecodeImage, PoolTokens
from sparknorm.foreign.base import imported
from sparknorm.foreign.features import FEATURES
from sparknorm.foreign.image_options import ImageOptions
from sparknorm.foreign.sessions import one_line
from sparknorm.formats import pytorch
from sparknorm.formats.hub import exporting
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.settings import (
    Known,
    Settings,
    any_value,
    class_names,
    in_order_of_ids,
    refuse,
    refuse_unknown,
    unknown_keys,
)

_CLASSIFIES = "ForImageClassification"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Processors that do just what the keys below say, so that transformers need not be asked.
_PLAIN_PROCESSORS = ("ViT", "Bit", "DeiT", "Beit", "ConvNext")
_CROP_BY_DEFAULT = ("Bit", "DeiT")
_SPELT_OUT = {"size", "resample", "image_mean", "image_std", "rescale_factor"}
_SWITCHES = ("do_resize", "do_rescale", "do_normalize")
_PROCESSOR_KEYS: Known = {
    **any_value(*_SPELT_OUT, *_SWITCHES, "do_convert_rgb"),
    **any_value("do_center_crop", "crop_size", "crop_pct", "do_reduce_labels", "reduce_labels"),
    **any_value("image_processor_type", "feature_extractor_type", "processor_class"),
    "do_pad": [False],
}
_CONVNEXT_STRETCHES_FROM = 384
# The features of a model without a pooler are its class token, or the mean over the image. A last
# state's shape does not show whether it has such a token, nor which of its axes has the channels.
_CLASS_TOKEN = (
    *("vit", "deit", "vit_mae", "vit_msn"),
    *("dinov2", "dinov2_with_registers", "dinov3_vit"),
)
_AVERAGED = (
    *("ijepa", "poolformer", "segformer", "swin", "swinv2"),
    *("resnet", "regnet", "mobilenet_v1", "mobilenet_v2"),
)
_TIMM_KEYS: Known = {
    **any_value("input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode"),
    **any_value("mean", "std", "num_classes", "label_names", "label_descriptions"),
    **any_value("test_input_size", "min_input_size", "test_crop_pct", "pool_size"),
    **any_value("test_pool_size", "first_conv", "classifier", "custom_load", "architecture", "tag"),
    **any_value("url", "file", "hf_hub_id", "source", "license", "description", "origin_url"),
    **any_value("paper_name", "paper_ids", "notes"),
    "hf_hub_filename": ["model.safetensors", "pytorch_model.bin"],
    "label_offset": [0],
}


def processor_settings(repository: Repository) -> Settings:
    """Those of the image processor, which are empty for a model of text."""
    nested = repository.settings("processor_config.json").get("image_processor")
    settings: Settings = nested or repository.settings("preprocessor_config.json")
    return settings


def image_model(repository: Repository) -> nn.Module:
    config = repository.settings("config.json")
    tasks = (_CLASSIFIES, "ForPreTraining", "ForMaskedImageModeling")
    classifies = exporting.task_of(config, tasks) == _CLASSIFIES
    options = _processor_options(repository)
    build = _exported if repository.onnx_file is None else _wrapped
    layers = build(repository, options, classifies)
    return _assembled(
        config, options, layers, classifies, class_names(config) if classifies else None
    )


def timm_model(repository: Repository) -> nn.Module:
    config = repository.settings("config.json")
    settings = _timm_settings(config)
    options, classifies = _timm_options(settings), settings.get("num_classes") != 0
    if repository.onnx_file is not None:
        layers = _wrapped(repository, options, classifies)
    else:
        model = _timm_torch_model(repository, config, settings)
        layers = [pytorch.converted(model, _example(options), (), splits=False)]
    names = _timm_class_names(config, settings) if classifies else None
    return _assembled(config, options, layers, classifies, names)


def _assembled(
    config: Settings,
    options: ImageOptions,
    layers: list[nn.Module],
    classifies: bool,
    names: tuple[str, ...] | None,
) -> nn.Module:
    if classifies and config.get("problem_type") == "multi_label_classification":
        layers = [*layers, nn.Sigmoid()]
    net = nn.Sequential(DecodeImage(options), *layers)
    (shape,) = (kind.shape for kind in net.signature().outputs.values())
    if names and shape != (len(names),):
        raise FormatError(f"it has {len(names)} labels, but gives rows of shape {shape}")
    net.class_names = names
    net.name = None if classifies else FEATURES
    return net


def _exported(repository: Repository, options: ImageOptions, classifies: bool) -> list[nn.Module]:
    auto_class = f"AutoModel{_CLASSIFIES}" if classifies else "AutoModel"
    model, has_pooler = exporting.torch_model(repository, auto_class)

    def result(y: Any) -> Any:
        if classifies:
            return y.logits
        if has_pooler and y.get("pooler_output") is not None:
            return y.pooler_output.flatten(1)
        state = y.last_hidden_state
        if _has_class_token(model.config.model_type):
            return state[:, 0]
        return state.mean((2, 3) if state.ndim == 4 else 1)

    example = {"pixel_values": _example(options)}
    return [pytorch.converted(exporting.giving(model, result), example, (), splits=False)]


def _has_class_token(model_type: str | None) -> bool:
    if model_type not in (*_CLASS_TOKEN, *_AVERAGED):
        raise FormatError(
            f"the model_type {model_type} gives no pooler_output, and how to pool it is not known"
        )
    return model_type in _CLASS_TOKEN


def _example(options: ImageOptions) -> Array:
    return np.random.default_rng(0).normal(size=(2, *options.shape)).astype(np.float32)


def _wrapped(repository: Repository, options: ImageOptions, classifies: bool) -> list[nn.Module]:
    from sparknorm.formats.onnx import reader, surgery, wrapping

    path = repository.onnx_file
    assert path is not None
    model = reader.read_model(path)
    pixels, *others = surgery.inputs_of(model.graph)
    if others:
        raise FormatError(f"{path.name} takes {others[0].name} beside the image")
    for dim, size in zip(pixels.type.tensor_type.shape.dim[1:], options.shape, strict=False):
        dim.dim_value = dim.dim_value or size
    outputs = [info.name for info in model.graph.output]
    usual = ["logits"] if classifies else ["pooler_output", "last_hidden_state"]
    chosen = next((name for name in usual if name in outputs), outputs[0])
    weights = wrapping.take_weights(model, path)
    core = wrapping.wrapped(model, weights, [chosen], [_example(options)])
    axes = len(core.outputs[0].shape)
    if axes < 2 or (classifies and axes == 2):
        return [core]
    if chosen == "logits" and not classifies:
        raise FormatError(f"{path.name} gives logits, and no hidden states to pool")
    model_type = repository.settings("config.json").get("model_type")
    if not classifies and chosen != "pooler_output" and _has_class_token(model_type):
        return [core, PoolTokens(["cls"])]
    return [core, PoolTokens(["mean"]) if axes == 2 else nn.GlobalAvgPool(keepdims=False)]


def _processor_options(repository: Repository) -> ImageOptions:
    settings = processor_settings(repository)
    refuse(settings, ["auto_map"], "preprocessor_config.json")
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    if _is_plain(kind, settings):
        return _options(kind, settings)
    with exporting.quiet_transformers() as transformers:
        auto = importlib.import_module(f"{transformers.__name__}.models.auto.image_processing_auto")
        processor = auto.AutoImageProcessor.from_pretrained(
            repository.folder, backend="pil", trust_remote_code=False, local_files_only=True
        )
        options = _options(type(processor).__name__, processor.to_dict())
        _check_against(processor, options)
    return options


def _is_plain(kind: str, settings: Settings) -> bool:
    """Whether the settings alone say all that the processor does."""
    family = kind.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    needed = set(_SPELT_OUT)
    if family in _CROP_BY_DEFAULT:
        needed.add("do_center_crop")
    if settings.get("do_center_crop"):
        needed.add("crop_size")
    return (
        family in _PLAIN_PROCESSORS
        and settings.keys() >= needed
        and None not in (settings.get(key, True) for key in (*needed, *_SWITCHES))
        and isinstance(settings["size"], dict)
        and not (family == "ConvNext" and settings.get("do_center_crop"))
        and not unknown_keys(settings, _PROCESSOR_KEYS)
    )


def _options(kind: str, settings: Settings) -> ImageOptions:
    """What the settings of a processor of transformers mean, with its defaults filled in."""
    size = {key: value for key, value in dict(settings.get("size") or {}).items() if value}
    cut = settings.get("crop_size") if settings.get("do_center_crop") else None
    crop = (cut["height"], cut["width"]) if isinstance(cut, dict) else cut
    shorter, geometry = size.get("shortest_edge"), dict[str, Any]()
    if size.keys() == {"height", "width"}:
        whole = size["height"], size["width"]
        geometry = {"size": crop or whole, "resize_to": whole if crop else None}
    elif size.keys() == {"shortest_edge"} and kind.startswith("ConvNext"):
        geometry = {"size": shorter}
        if size["shortest_edge"] < _CONVNEXT_STRETCHES_FROM:
            geometry["resize_shorter"] = int(
                size["shortest_edge"] / (settings.get("crop_pct") or 0.875)
            )
    elif size.keys() == {"shortest_edge"} and crop:
        geometry = {"size": crop, "resize_shorter": shorter}
    if not geometry or not settings.get("do_resize", True):
        raise FormatError(f"{kind} with size {size} gives no fixed size, which is not supported")
    factor = settings["rescale_factor"] if settings.get("do_rescale", True) else 1
    normalizes = settings.get("do_normalize", True)
    mean, deviation = (settings["image_mean"], settings["image_std"]) if normalizes else (0, 1)
    interpolation = _RESAMPLING.get(settings["resample"], str(settings["resample"]))
    return _checked(geometry, mean, deviation, factor, interpolation, "down")


def _checked(
    geometry: dict[str, Any], mean: Any, deviation: Any, factor: float, kernel: str, rounding: str
) -> ImageOptions:
    try:
        return ImageOptions(
            mean=tuple((np.ravel(mean) / factor).tolist()),
            scale=tuple((factor / np.ravel(deviation)).tolist()),
            interpolation=kernel,
            crop_rounding=rounding,
            **geometry,
        )
    except ConfigError as error:
        raise FormatError(f"its preprocessing is not supported: {error}") from None


def _check_against(processor: Any, options: ImageOptions) -> None:
    """A processor's class may do more than its settings show."""
    from PIL import Image

    for height, width in ((301, 422), (93, 50)):
        pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.save(file, "BMP")
        ours, theirs = (
            options.read(file.getvalue()),
            np.asarray(processor(picture)["pixel_values"][0]),
        )
        if ours is None or ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-4):
            raise FormatError(f"the preprocessing of {type(processor).__name__} is not supported")


def _timm_settings(config: Settings) -> Settings:
    """`pretrained_cfg`, with what the rest of the file overrides in it."""
    refuse_unknown(config["pretrained_cfg"], _TIMM_KEYS, "pretrained_cfg of config.json")
    keys = ("num_classes", "label_names", "label_descriptions")
    settings: Settings = config["pretrained_cfg"] | {
        key: config[key] for key in keys if key in config
    }
    arguments = config.get("model_args") or {}
    is_flexible = arguments.get("dynamic_img_size") or arguments.get("use_naflex")
    if is_flexible or arguments.get("strict_img_size") is False:
        settings["fixed_input_size"] = False
    if "num_classes" in arguments:
        settings["num_classes"] = arguments["num_classes"]
    if arguments.get("img_size") and settings.get("fixed_input_size"):
        size = np.broadcast_to(arguments["img_size"], 2).tolist()
        settings["input_size"] = [settings["input_size"][0], *size]
    return settings


def _timm_options(settings: Settings) -> ImageOptions:
    channels, height, width = settings["input_size"]
    share, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    geometry: dict[str, Any] = {"size": (height, width)}
    if mode == "squash":
        geometry["resize_to"] = int(height / share), int(width / share)
    elif mode == "center" and height == width:
        geometry["resize_shorter"] = int(height / share)
    else:
        raise FormatError(f"the crop_mode {mode} to {height}x{width} pixels is not supported")
    if channels != 3:
        raise FormatError(f"an input of {channels} channels is not supported")
    kernel = settings.get("interpolation", "bicubic")
    return _checked(geometry, settings["mean"], settings["std"], 1 / 255, kernel, "nearest")


def _timm() -> Any:
    try:
        return imported("timm", "timm", "a model of timm")
    except RuntimeError as error:
        raise ConfigError(
            f"timm does not import ({one_line(error)}); install the torchvision that suits torch"
        ) from error


def _timm_torch_model(repository: Repository, config: Settings, settings: Settings) -> Any:
    timm, architecture = _timm(), config["architecture"]
    if not timm.is_model(architecture) or ":" in architecture:
        raise FormatError(f"timm {timm.__version__} has no architecture {architecture}")
    try:
        # The entry point, since `create_model` has arguments that would open a checkpoint.
        build = timm.models.model_entrypoint(architecture.partition(".")[0])
        model = build(
            pretrained=False, pretrained_cfg=dict(settings), **config.get("model_args") or {}
        )
        loader = importlib.import_module("safetensors.torch")
        model.load_state_dict(loader.load_file(repository.path("model.safetensors")))
    except Exception as error:  # Building and loading fail with any type.
        raise FormatError(f"timm cannot load it: {one_line(error)}") from error
    return model


def _timm_class_names(config: Settings, settings: Settings) -> tuple[str, ...] | None:
    """Those in the file, or else timm's descriptions of the ImageNet classes."""
    if config.get("id2label"):
        return class_names(config)
    if names := settings.get("label_names"):
        names = in_order_of_ids(names, "label_names") if isinstance(names, dict) else names
        described = settings.get("label_descriptions")
        described = described if isinstance(described, dict) else {}
        return tuple(str(described.get(name, name)) for name in names)
    try:
        data = importlib.import_module("timm.data")
    except (ImportError, RuntimeError):  # A repository with an ONNX file runs without timm.
        return None
    if (subset := data.infer_imagenet_subset(settings)) is None:
        return None
    info = data.ImageNetInfo(subset)
    return tuple(info.index_to_description(index) for index in range(info.num_classes()))
