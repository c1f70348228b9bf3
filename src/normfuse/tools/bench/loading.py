"""Loading a user's model from Hugging Face, by name or folder, with sample inputs for it."""

import importlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfuse.tools.bench import diffusion
from normfuse.tools.bench.models import Work

SENTENCES = (
    "The ferry left the harbour an hour before the fog came in, and those who had missed it "
    "waited in the cafe by the slipway until the lamps along the sea wall were lit.",
    "Normalise each row, then scale it.",
    "She repaired the old radio with parts from a broken clock.",
    "How long does bread dough need to rise in a cold kitchen?",
)
_HEADS = ("LM", "LMHeadModel", "ConditionalGeneration", "Classification")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "*.spm")

Inputs = Mapping[str, Any]


class LoadError(OSError):
    """Why a model cannot be tried, in words that follow its name."""


def pretrained(
    name: str,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    train: bool = False,
    unpad: bool = False,
) -> Work:
    """A model without its head, on its samples."""
    model, inputs = with_samples(name, dtype, unpad)
    tried(model, inputs := moved(inputs, device), device)
    return Work(model, runner(inputs), train, unpad)


def with_samples(
    name: str, dtype: torch.dtype, unpad: bool, head: bool = False
) -> tuple[Any, Inputs]:
    """A text model with a few sentences, or a vision or diffusion model with noise."""
    config = _read(name, "config.json")
    if config is None:
        return _without_config(name, dtype)
    if "_class_name" in config and "model_type" not in config:
        if unpad:
            raise LoadError("it is a diffusers model, and --unpad is for text models")
        return _from_diffusers(name, config["_class_name"], dtype)
    _check_model_type(config)
    return _from_transformers(name, dtype, _with_head(config) if head else "AutoModel")


def tried(model: Any, inputs: Inputs, device: torch.device | str) -> Tensor:
    """Moves the model, and gives its first output. Some need inputs of other kinds as well."""
    dtype = next(model.parameters()).dtype
    with step(f"it does not run on sample inputs in {dtype} on {device}"), torch.no_grad():
        return runner(inputs)(model.to(device))


def has_loss(model: Any) -> bool:
    """Of a model or its class."""
    return "labels" in inspect.signature(model.forward).parameters


def load(auto: str, name: str, **options: Any) -> Any:
    kind = getattr(_library("transformers"), auto)
    return kind.from_pretrained(name, trust_remote_code=False, **options)


def runner(inputs: Inputs) -> Callable[[Any], Tensor]:
    """Gives the first output, with zeros for any padding."""

    def run(model: Any) -> Any:
        y = model(**inputs)[0]
        padded = "attention_mask" in inputs and y.ndim == 3
        return y * inputs["attention_mask"][..., None] if padded else y

    return run


def installed(name: str) -> Any:
    if find_spec(name) is None:
        raise LoadError(f"that needs {name}: pip install {name}")
    with step(f"{name} cannot be imported"):
        return importlib.import_module(name)


def _library(name: str) -> Any:
    """transformers or diffusers, told to print nothing."""
    library = installed(name)
    library.logging.set_verbosity(library.logging.CRITICAL)
    library.logging.disable_progress_bar()
    return library


@contextmanager
def step(failure: str) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:  # the hub, the tokenizers and safetensors have their own types
        detail = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LoadError(f"{failure}: {detail}") from error


def _read(name: str, file: str) -> dict[str, Any] | None:
    """One of the model's JSON files, if it has that one."""
    with step("it cannot be opened"):
        if Path(name).is_file():
            raise LoadError("it is a file, expected the folder that save_pretrained wrote")
        path = Path(name, file) if name and Path(name).is_dir() else _download(name, file)
        if path is None or not path.exists():
            return None
    with step(f"its {file} cannot be read"):
        found = json.loads(path.read_bytes())
    if not isinstance(found, dict):
        raise LoadError(f"its {file} holds no JSON object")
    return found


def _download(name: str, file: str) -> Path | None:
    absent = "there is no such folder"
    if not name or name.startswith((".", "~")) or Path(name).is_absolute() or name.count("/") > 1:
        raise LoadError(absent)
    if find_spec("huggingface_hub") is None:
        raise LoadError(
            f"{absent}, and a model's name needs transformers: pip install transformers"
        )
    from huggingface_hub import errors, hf_hub_download, utils

    utils.disable_progress_bars()
    utils.logging.set_verbosity_error()
    try:
        return Path(hf_hub_download(name, file))
    except errors.HFValidationError:
        raise LoadError(absent) from None
    except errors.GatedRepoError:
        raise LoadError(
            "it is gated: ask for access on its page, and run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise LoadError(f"{absent}, and the Hub shows no model of that name") from None
    except errors.LocalEntryNotFoundError:
        raise LoadError(f"{absent}, and the Hub is out of reach or refused the request") from None
    except errors.EntryNotFoundError:
        return None


def _without_config(name: str, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    if (adapter := _read(name, "adapter_config.json")) is not None:
        try:  # transformers loads one on its base model, given peft and a tokenizer
            return _from_transformers(name, dtype)
        except LoadError as error:
            kind = "LoRA" if adapter.get("peft_type", "LORA") == "LORA" else "PEFT"
            base = adapter.get("base_model_name_or_path")
            raise LoadError(
                f"it is a {kind} adapter and no whole model: give its base model"
                f"{f', {base!r},' if base else ''} or save it with merge_and_unload()"
            ) from error
    if (index := _read(name, "model_index.json")) is not None:
        parts = [
            part
            for part, entry in index.items()
            if isinstance(entry, list) and entry and str(entry[-1]) in diffusion.CLASSES
        ]
        if not parts:
            raise LoadError(f"it is a diffusers pipeline with none of {_diffusers_classes()}")
        if Path(name).is_dir():
            choices = " or ".join(str(Path(name, part)) for part in parts)
            raise LoadError(f"it is a diffusers pipeline: give one model's folder, {choices}")
        raise LoadError(
            f"it is a diffusers pipeline: download it, and give its folder {' or '.join(parts)}"
        )
    if any(Path(name).glob("*lora*.safetensors")):
        raise LoadError("it holds LoRA weights and no whole model: give the base model")
    inner = sorted(str(path.parent) for path in Path(name).glob("*/config.json"))
    hint = f"; {inner[-1]} has one" if inner else ""
    raise LoadError(f"it has no config.json, which save_pretrained writes{hint}")


def _check_model_type(config: Mapping[str, Any]) -> None:
    transformers, kind = _library("transformers"), config.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return
    if "auto_map" in config:
        raise LoadError("it needs code of its own, which normfuse does not run")
    if kind is not None:
        raise LoadError(
            f"its model_type is {kind!r}, which transformers {transformers.__version__} lacks"
        )
    if "architecture" not in config:  # timm's, which transformers wraps
        raise LoadError("its config.json names no model of transformers or diffusers")


def _with_head(config: Mapping[str, Any]) -> str:
    """The class that the model was saved from, if that has one of the usual losses."""
    with step("its config.json names no class"):
        saved = str((config.get("architectures") or [""])[0])
        kind = getattr(_library("transformers"), saved, None) if saved.endswith(_HEADS) else None
        return saved if kind and has_loss(kind) else "AutoModel"


def _from_transformers(
    name: str, dtype: torch.dtype, kind: str = "AutoModel"
) -> tuple[Any, dict[str, Any]]:
    with step("its configuration or weights do not load"):
        model = load(kind, name, dtype=dtype)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 224)
        size = (size, size) if isinstance(size, int) else size
        channels = getattr(model.config, "num_channels", 3)
        return model, {"pixel_values": torch.rand(2, channels, *size, dtype=dtype)}
    if model.main_input_name != "input_ids":
        raise LoadError(f"it takes {model.main_input_name}, expected a text or vision model")
    # Without any of these, transformers may make up a tokenizer that knows no words.
    if Path(name).is_dir() and not any(any(Path(name).glob(each)) for each in _TOKENIZER_FILES):
        raise LoadError("it has no tokenizer: save one there with tokenizer.save_pretrained")
    with step("its tokenizer does not work"):
        tokenizer = load("AutoTokenizer", name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        inputs = dict(tokenizer(list(SENTENCES), padding=True, return_tensors="pt"))
    known = getattr(model.config, "vocab_size", None)
    if known and (inputs["input_ids"] >= known).any():
        raise LoadError(f"its tokenizer has {len(tokenizer)} tokens, and the model only {known}")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return model, inputs


def _from_diffusers(name: str, kind: object, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    if str(kind) not in diffusion.CLASSES:  # known before gigabytes of weights are read
        raise LoadError(f"it is diffusers' {kind}, expected one of {_diffusers_classes()}")
    with step("its configuration or weights do not load"):
        model = getattr(_library("diffusers"), str(kind)).from_pretrained(name, torch_dtype=dtype)
    with step("no sample inputs can be made for it"):
        return model, diffusion.sample_inputs(model, dtype)


def _diffusers_classes() -> str:
    return ", ".join(diffusion.CLASSES)


def moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    return value.to(device)
