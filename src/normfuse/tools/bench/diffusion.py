"""Sample inputs for diffusers' models, made from their configurations."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn

Inputs = dict[str, Any]

_BATCH = 2
_TEXT_TOKENS = 77  # CLIP's
# The longest sides, so that a model that was made for large images is timed in minutes on a CPU.
_LATENT_SIDE, _IMAGE_SIDE = 64, 256


def sample_inputs(model: Any, dtype: torch.dtype) -> Inputs:
    """Keyword arguments for the model's forward, on the CPU."""
    if (make := _MAKERS.get(kind := type(model).__name__)) is None:
        raise ValueError(f"it is a {kind} that is neither DiT nor PixArt")
    return _cast(make(model), dtype)


def _cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {
        name: _cast(x, dtype)
        if isinstance(x, dict)
        else x.to(dtype)
        if x.is_floating_point()
        else x
        for name, x in inputs.items()
    }


def _image(config: Any, longest: int, multiple: int) -> Tensor:
    """Noise of the configured size or less, with sides that the model can halve or cut up."""
    size = config.get("sample_size") or longest
    sides = [size, size] if isinstance(size, int) else size
    sides = [math.ceil(min(side, longest) / multiple) * multiple for side in sides]
    return randn(_BATCH, config.in_channels, *sides)


def _shrinking(blocks: Any) -> int:
    """Each block but the last halves the sides."""
    return 1 << (len(blocks) - 1)


def _timesteps() -> Tensor:
    return torch.linspace(100, 900, _BATCH).long()


def _labels(count: int) -> Tensor:
    return torch.randint(count, (_BATCH,))


def _text(width: int) -> Tensor:
    return randn(_BATCH, _TEXT_TOKENS, width)


def _unet(model: Any) -> Inputs:
    config = model.config
    timesteps = _timesteps()
    if config.time_embedding_type == "learned":
        timesteps %= config.num_train_timesteps
    sample = _image(config, _LATENT_SIDE, _shrinking(config.block_out_channels))
    inputs = {"sample": sample, "timestep": timesteps}
    match config.class_embed_type:
        case None if config.num_class_embeds is not None:
            inputs["class_labels"] = _labels(config.num_class_embeds)
        case "timestep":
            inputs["class_labels"] = _timesteps()
        case "identity":
            inputs["class_labels"] = randn(_BATCH, model.time_embedding.linear_2.out_features)
        case "projection" | "simple_projection":
            inputs["class_labels"] = randn(_BATCH, config.projection_class_embeddings_input_dim)
    return inputs


def _conditional_unet(model: Any) -> Inputs:
    config, inputs = model.config, _unet(model)
    if config.addition_embed_type not in (None, "text", "text_time"):
        raise ValueError(f"its addition_embed_type is {config.addition_embed_type!r}")
    if config.encoder_hid_dim_type not in (None, "text_proj"):
        raise ValueError(f"its encoder_hid_dim_type is {config.encoder_hid_dim_type!r}")
    width = config.encoder_hid_dim or config.cross_attention_dim
    if not isinstance(width, int):  # one for each block, and None where it does not attend
        width = next(filter(None, width))
    inputs["encoder_hidden_states"] = _text(width)
    if config.time_cond_proj_dim:
        inputs["timestep_cond"] = randn(_BATCH, config.time_cond_proj_dim)
    if config.addition_embed_type == "text_time":
        # SDXL joins pooled text to the embeddings of some sizes. Only the total width is stated.
        pooled = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
        sizes = torch.full((_BATCH, 1), 1024.0)
        inputs["added_cond_kwargs"] = {"text_embeds": randn(_BATCH, pooled), "time_ids": sizes}
    return inputs


def _autoencoder(model: Any) -> Inputs:
    """It encodes an image, and decodes the result."""
    config = model.config
    blocks = config.get("block_out_channels") or config.encoder_block_out_channels
    return {"sample": _image(config, _IMAGE_SIDE, _shrinking(blocks))}


def _patches(config: Any) -> Inputs:
    latents = _image(config, _LATENT_SIDE, config.patch_size)
    return {"hidden_states": latents, "timestep": _timesteps()}


def _dit(model: Any) -> Inputs:
    return _patches(model.config) | {"class_labels": _labels(model.config.num_embeds_ada_norm)}


def _captioned(model: Any) -> Inputs:
    config = model.config
    text = _text(config.caption_channels or config.cross_attention_dim)
    return _patches(config) | {"encoder_hidden_states": text}


def _pixart(model: Any) -> Inputs:
    sizes = {"resolution": torch.full((_BATCH, 2), 1024.0), "aspect_ratio": torch.ones(_BATCH, 1)}
    return _captioned(model) | {"added_cond_kwargs": sizes}


def _joint_text(config: Any) -> Inputs:
    return {
        "encoder_hidden_states": _text(config.joint_attention_dim),
        "pooled_projections": randn(_BATCH, config.pooled_projection_dim),
    }


def _sd3(model: Any) -> Inputs:
    return _patches(model.config) | _joint_text(model.config)


def _flux(model: Any) -> Inputs:
    """Its input is already cut into 2x2 patches, each with its place. Time runs from 0 to 1."""
    config, side = model.config, _LATENT_SIDE // 2
    places = torch.zeros(side * side, len(config.axes_dims_rope))
    places[:, -2:] = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    inputs = _joint_text(config) | {
        "hidden_states": randn(_BATCH, len(places), config.in_channels),
        "timestep": _timesteps() / 1000,
        "img_ids": places,
        "txt_ids": places.new_zeros(_TEXT_TOKENS, places.shape[1]),
    }
    return inputs | ({"guidance": torch.full((_BATCH,), 3.5)} if config.guidance_embeds else {})


_MAKERS: dict[str, Callable[[Any], Inputs]] = {
    "UNet2DModel": _unet,
    "UNet2DConditionModel": _conditional_unet,
    "AutoencoderKL": _autoencoder,
    "AutoencoderDC": _autoencoder,
    "VQModel": _autoencoder,
    "DiTTransformer2DModel": _dit,
    "PixArtTransformer2DModel": _pixart,
    "SanaTransformer2DModel": _captioned,
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": _flux,
}
# The first DiT and PixArt checkpoints name one class, which diffusers loads as today's.
CLASSES = (*_MAKERS, "Transformer2DModel")
