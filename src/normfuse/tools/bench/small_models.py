"""Two or three layers of today's models, with random weights and no head, on about 4,000 tokens."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import randn

from normfuse.tools.bench.models import Work

Built = tuple[Any, dict[str, Any]]  # a model, and the keywords of its forward


def _text(kind: str, **settings: Any) -> Built:
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 320, "num_hidden_layers": 2, "num_attention_heads": 5}
    config = transformers.AutoConfig.for_model(kind, vocab_size=256, **sizes, **settings)
    return transformers.AutoModel.from_config(config), {"input_ids": torch.randint(256, (32, 128))}


_decoder = functools.partial(_text, intermediate_size=1024, num_key_value_heads=1, use_cache=False)


def _lora() -> Built:
    peft, (model, inputs) = importlib.import_module("peft"), _decoder("llama")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model), inputs


def _modernbert() -> Built:
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    return _text("modernbert", intermediate_size=480, **tokens)


def _dit() -> Built:
    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        num_attention_heads=5, attention_head_dim=64, num_layers=2, sample_size=24
    )
    for block in model.transformer_blocks:  # or each step would drop other labels
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    steps = torch.arange(28)
    return model, {"hidden_states": randn(28, 4, 24, 24), "timestep": steps, "class_labels": steps}


def _flux() -> Built:
    model = importlib.import_module("diffusers").FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=2, attention_head_dim=64,
        num_attention_heads=4, joint_attention_dim=256, pooled_projection_dim=64,
        axes_dims_rope=(16, 24, 24),
    )  # fmt: skip
    return model, {
        "hidden_states": randn(24, 144, 16),
        "encoder_hidden_states": randn(24, 24, 256),
        "pooled_projections": randn(24, 64),
        "timestep": torch.rand(24),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(12.0), torch.arange(12.0)),
        "txt_ids": torch.zeros(24, 3),
    }


def _vae() -> Built:
    decoder = importlib.import_module("diffusers.models.autoencoders.vae").Decoder(
        4, 3, ("UpDecoderBlock2D",) * 2, block_out_channels=(64, 96), layers_per_block=1
    )
    return decoder, {"sample": randn(5, 4, 32, 32)}


def _convnext() -> Built:
    transformers = importlib.import_module("transformers")
    config = transformers.ConvNextConfig(depths=[2, 2, 1, 1], hidden_sizes=[80, 160, 320, 640])
    return transformers.ConvNextModel(config), {"pixel_values": randn(12, 3, 128, 128)}


BUILDERS: dict[str, Callable[[], Built]] = {
    "llama": functools.partial(_decoder, "llama"),
    "llama-lora": _lora,
    "qwen3": functools.partial(_decoder, "qwen3", head_dim=128),
    "modernbert": _modernbert,
    "dit": _dit,
    "flux": _flux,
    "vae": _vae,
    "convnext": _convnext,
}


def work(name: str, dtype: torch.dtype, device: torch.device) -> Work:
    model, given = BUILDERS[name]()
    inputs = {n: x.to(device, dtype if x.is_floating_point() else None) for n, x in given.items()}

    def run(model: Any) -> Any:
        result = model(**inputs)
        return result if isinstance(result, torch.Tensor) else result[0]

    return Work(torch.nn.Module.to(model, device, dtype), run, train=True)
