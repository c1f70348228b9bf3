"""Small diffusers models with random weights, each with the keywords of its forward."""

import diffusers
import torch
from torch import randn

_DOWN, _UP = ("DownBlock2D", "CrossAttnDownBlock2D"), ("CrossAttnUpBlock2D", "UpBlock2D")
_UNET = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
_TEXT_UNET = _UNET | {"cross_attention_dim": 12, "attention_head_dim": 4}
_VAE = _UNET | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
_STEPS = torch.tensor([3, 500])


def _image(name="sample", channels=4):
    return {name: randn(2, channels, 8, 8), "timestep": _STEPS}


def _text(width=12):
    return {"encoder_hidden_states": randn(2, 5, width)}


def _latents(**more):
    return _image("hidden_states") | _text() | more


def _video(*shape):
    return {"hidden_states": randn(2, *shape, 4, 4), "timestep": _STEPS} | _text()


def _tokens(rank, **more):
    return _text() | {
        "hidden_states": randn(2, 6, 4),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(6, rank) * 5,
        "txt_ids": torch.zeros(5, rank),
        **more,
    }


# By a name that starts with the class's: its settings, and what makes its inputs.
MODELS = {
    "UNet2DModel": (
        _UNET | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "attention_head_dim": 4}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        lambda: _image(channels=3),
    ),
    "UNet2DConditionModel": (
        _TEXT_UNET | {"down_block_types": _DOWN, "up_block_types": _UP},
        lambda: _image() | _text(),
    ),
    "UNet2DConditionModel with a scale and a shift": (
        _TEXT_UNET | {"down_block_types": _DOWN, "up_block_types": _UP}
        | {"resnet_time_scale_shift": "scale_shift", "use_linear_projection": True},
        lambda: _image() | _text(),
    ),
    "UNet3DConditionModel": (
        _TEXT_UNET | {"down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D")}
        | {"up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D")},
        lambda: {"sample": randn(2, 4, 2, 8, 8), "timestep": _STEPS} | _text(),
    ),
    "AutoencoderKL": (_VAE, lambda: {"sample": randn(2, 3, 8, 8)}),
    "AsymmetricAutoencoderKL": (
        {"down_block_out_channels": (8,), "up_block_out_channels": (8,), "norm_num_groups": 4},
        lambda: {"sample": randn(2, 3, 8, 8)},
    ),
    "AutoencoderKLTemporalDecoder": (
        {"block_out_channels": (32,)},
        lambda: {"sample": randn(2, 3, 4, 4), "num_frames": 2},
    ),
    "VQModel": (_VAE | {"num_vq_embeddings": 2}, lambda: {"sample": randn(2, 3, 8, 8)}),
    "Transformer2DModel": (
        _HEADS | {"in_channels": 4, "norm_num_groups": 2, "cross_attention_dim": 12},
        lambda: {"hidden_states": randn(2, 4, 4, 4)} | _text(),
    ),
    "DiTTransformer2DModel": (
        _HEADS | {"sample_size": 8},
        lambda: _image("hidden_states") | {"class_labels": _STEPS},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 12},
        _latents,
    ),
    "SD3Transformer2DModel": (
        _HEADS | {"sample_size": 8, "in_channels": 4, "joint_attention_dim": 12}
        | {"caption_projection_dim": 16, "pooled_projection_dim": 6, "qk_norm": "rms_norm"},
        lambda: _latents(pooled_projections=randn(2, 6)),
    ),
    "SanaTransformer2DModel": (
        _HEADS | {"in_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 8}
        | {"cross_attention_dim": 16, "caption_channels": 12, "sample_size": 8},
        _latents,
    ),
    "AuraFlowTransformer2DModel": (
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_mmdit_layers": 1}
        | {"num_single_dit_layers": 1, "joint_attention_dim": 12, "caption_projection_dim": 16}
        | {"sample_size": 8, "pos_embed_max_size": 64},
        _latents,
    ),
    "FluxTransformer2DModel": (
        _HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 12}
        | {"pooled_projection_dim": 6, "axes_dims_rope": (2, 2, 4)},
        lambda: _tokens(3, pooled_projections=randn(2, 6)),
    ),
    "Flux2Transformer2DModel": (
        _HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 12}
        | {"axes_dims_rope": (2, 2, 2, 2)},
        lambda: _tokens(4, guidance=torch.rand(2)),
    ),
    "CogVideoXTransformer3DModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "time_embed_dim": 6, "text_embed_dim": 12}
        | {"sample_width": 4, "sample_height": 4, "sample_frames": 5, "max_text_seq_length": 5},
        lambda: _video(2, 4),
    ),
    "WanTransformer3DModel": (
        _HEADS | {"attention_head_dim": 12, "in_channels": 4, "text_dim": 12, "ffn_dim": 32},
        lambda: _video(4, 2),
    ),
}  # fmt: skip


def tiny(name):
    settings, inputs = MODELS[name]
    model = getattr(diffusers, name.split()[0])(**settings)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    # Training would draw masks and drop labels. Gradients are taken all the same.
    return model.eval(), inputs()
