"""Small models with random weights, from four libraries that normfuse knows nothing about.

    model, inputs = build("timm/swin")
    model(*inputs)                        # a tensor

`make slow` installs the libraries without their dependencies. The sample follows each library's
families of models, whatever fuses in them.
"""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

FOLDER = Path(sys.prefix, "libraries")  # where the Makefile puts them
if FOLDER.is_dir():
    sys.path.append(str(FOLDER))

LIBRARIES = ("timm", "litgpt", "torchtune", "x_transformers")
installed = pytest.mark.skipif(
    not all(map(find_spec, LIBRARIES)), reason="`make slow` installs these libraries"
)
BATCH, TOKENS, VOCABULARY = 3, 12, 96

# What their models import and never call: trainers, data sets and quantisation.
_UNUSED = ("torchvision", "torchao", "datasets", "omegaconf", "tiktoken", "assoc_scan")
_UNUSED += ("sentencepiece", "litgpt.scripts", "litgpt.utils", "litgpt.api", "litgpt.prompts")
_UNUSED += ("litgpt.tokenizer", "torchtune.datasets", "torchtune.training")


class _Anything(type):
    """A class that serves as any name of an absent module, and as a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *args, **kwargs):
        return cls


class _Absent:
    """An importer of empty modules."""

    def find_spec(self, name, path, target=None):
        is_unused = any(f"{name}.".startswith(f"{unused}.") for unused in _UNUSED)
        return ModuleSpec(name, self, is_package=True) if is_unused else None

    def create_module(self, spec):
        module = ModuleType(spec.name)
        module.__getattr__ = partial(_Anything.__getattr__, _Anything)
        return module

    def exec_module(self, module):
        pass


@cache
def imported(name):
    """A module of those libraries. No empty module stays for other code to find."""
    # transformers notes which of these packages exist when it is first imported.
    import_module("transformers")
    absent = _Absent()
    sys.meta_path.insert(0, absent)
    try:
        return import_module(name)
    finally:
        sys.meta_path.remove(absent)
        for key, module in list(sys.modules.items()):
            if type(module) is ModuleType and vars(module).get("__loader__") is absent:
                del sys.modules[key]


def _tokens():
    return torch.randint(VOCABULARY, (BATCH, TOKENS))


def _timm(name, size=64, **settings):
    model = imported("timm").create_model(name, num_classes=10, **settings)
    return model, (torch.randn(BATCH, 3, size, size),)


def _timm_class(name, **settings):
    model = getattr(imported("timm.models"), name)(num_classes=10, **settings)
    return model, (torch.randn(BATCH, 3, 64, 64),)


def _vit(name, size=64, **settings):
    sizes = {"img_size": size, "embed_dim": 64, "depth": 2, "num_heads": 4}
    return _timm(name, size, **sizes | settings)


def _litgpt(name, **settings):
    library = imported("litgpt")
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_query_groups": 2, "head_size": 16}
    sizes |= {"intermediate_size": 96, "padded_vocab_size": VOCABULARY, "block_size": 32}
    return library.GPT(library.Config.from_name(name, **sizes | settings)), (_tokens(),)


def _torchtune(family, builder=None, **settings):
    make = getattr(imported(f"torchtune.models.{family}._component_builders"), builder or family)
    sizes = {"vocab_size": VOCABULARY, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
    sizes |= {"embed_dim": 64, "intermediate_dim": 96, "max_seq_len": 32}
    given = {key: value for key, value in (sizes | settings).items() if value is not None}
    return make(**given), (_tokens(),)


class _First(nn.Module):
    """For a model that returns several things."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def _torchtune_clip(**settings):
    make = imported("torchtune.models.clip._component_builders").clip_vision_encoder
    model = make(32, 8, embed_dim=64, num_layers=2, num_heads=4, max_num_tiles=1, **settings)
    return _First(model), (torch.randn(BATCH, 1, 1, 3, 32, 32),)


def _x(layers="Decoder", **settings):
    library = imported("x_transformers")
    sizes = {"dim": 64, "depth": 2, "heads": 4, "attn_dim_head": 16, "verbose": False}
    stack = getattr(library, layers)(**sizes | settings)
    model = library.TransformerWrapper(num_tokens=VOCABULARY, max_seq_len=32, attn_layers=stack)
    return model, (_tokens(),)


def _x_vit():
    library = imported("x_transformers")
    stack = library.Encoder(dim=64, depth=2, heads=4, attn_dim_head=16)
    model = library.ViTransformerWrapper(
        image_size=32, patch_size=8, num_classes=10, attn_layers=stack
    )
    return model, (torch.randn(BATCH, 3, 32, 32),)


_STAGES = {"depths": (1, 1, 2, 1), "dims": (16, 32, 48, 64)}
_SWIN = {"img_size": 64, "embed_dim": 32, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
_SWIN |= {"drop_path_rate": 0.0}
_NO_KV = {"num_kv_heads": None, "intermediate_dim": None}
_T5 = {"mlp_dim": 96, "head_dim": 16, "rel_pos_num_buckets": 8, "rel_pos_max_dist": 16}
_T5 |= {"norm_eps": 1e-6, "max_seq_len": TOKENS}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LORA = {"lora_attn_modules": ["q_proj", "v_proj"], "lora_rank": 4, "lora_alpha": 8}

PLAIN = {
    "timm/vit": partial(_vit, "vit_tiny_patch16_224"),
    "timm/vit_siglip": partial(_vit, "vit_base_patch16_siglip_224"),  # no class token
    "timm/vit_gap": partial(_vit, "vit_medium_patch16_gap_256"),  # no class token
    "timm/vit_dinov2": partial(_vit, "vit_small_patch14_dinov2", 56),
    "timm/vit_clip": partial(_vit, "vit_base_patch16_clip_quickgelu_224"),
    "timm/aimv2": partial(_vit, "aimv2_large_patch14_224", 56),  # no class token
    "timm/deit3": partial(_vit, "deit3_small_patch16_224"),
    "timm/beit": partial(_vit, "beit_base_patch16_224"),
    "timm/cait": partial(_vit, "cait_xxs24_224"),
    "timm/xcit": partial(_vit, "xcit_nano_12_p16_224"),
    "timm/swin": partial(_timm, "swin_tiny_patch4_window7_224", **_SWIN),
    "timm/swinv2": partial(_timm, "swinv2_tiny_window8_256", **_SWIN),
    "timm/convnext": partial(_timm, "convnext_tiny", **_STAGES),
    "timm/convnext_atto": partial(_timm, "convnext_atto", **_STAGES),  # 1x1 convolutions
    "timm/convnextv2": partial(_timm, "convnextv2_tiny", **_STAGES),
    "timm/mixer": partial(_timm_class, "MlpMixer", img_size=64, embed_dim=64, num_blocks=2),
    "timm/metaformer": partial(_timm_class, "MetaFormer", **_STAGES),
    "timm/pvt_v2": partial(_timm, "pvt_v2_b0", depths=(1, 1, 2, 1)),
    "torchtune/clip_vision": _torchtune_clip,
    "torchtune/clip_text": partial(
        _torchtune, "clip", "clip_text_encoder", **_NO_KV, max_seq_len=TOKENS
    ),
    "torchtune/t5": partial(_torchtune, "t5", "t5_encoder", **_NO_KV, **_T5),
    "x_transformers/decoder": _x,
    "x_transformers/post_norm": partial(_x, "Encoder", pre_norm=False),
    "x_transformers/t5": partial(_x, "Encoder", rel_pos_bias=True, use_rmsnorm=True, ff_glu=True),
    "x_transformers/alibi": partial(_x, alibi_pos_bias=True, sandwich_norm=True),
    "x_transformers/vit": _x_vit,
}
ROTARY = {
    "timm/eva02": partial(_vit, "eva02_tiny_patch14_224", 56),
    "timm/vit_rope_gap": partial(_vit, "vit_medium_patch16_rope_reg1_gap_256"),
    "timm/vit_rope_axial": partial(_vit, "vit_small_patch16_rope_224"),
    "timm/vit_rope_mixed": partial(_vit, "vit_small_patch16_rope_mixed_224"),  # learnt angles
    "timm/vit_pe": partial(_vit, "vit_pe_core_tiny_patch16_384"),
    "timm/dinov3": partial(_vit, "vit_small_patch16_dinov3"),
    "timm/samvit_rope": partial(
        _vit, "samvit_base_patch16", use_rope=True, use_rel_pos=False, window_size=2
    ),
    "timm/qwen3_vit": partial(_timm, "qwen3_vit_88m", embed_dim=64, depth=2, num_heads=4),
    "timm/gemma4_vit": partial(_timm, "gemma4_vit_167m", 96, embed_dim=64, depth=2),
    "litgpt/pythia": partial(_litgpt, "pythia-14m", n_query_groups=4),
    "litgpt/llama3": partial(_litgpt, "Llama-3.2-1B"),
    "litgpt/falcon": partial(_litgpt, "falcon-7b", n_query_groups=1),
    "litgpt/phi2": partial(_litgpt, "phi-2", n_query_groups=4),
    "litgpt/gemma2": partial(_litgpt, "gemma-2-2b"),
    "litgpt/gemma3": partial(_litgpt, "Gemma-3-1b-it"),
    "litgpt/qwen3": partial(_litgpt, "Qwen3-0.6B"),
    "litgpt/olmo2": partial(_litgpt, "OLMo-2-1124-7B"),
    "litgpt/mixtral": partial(_litgpt, "Mixtral-8x7B-v0.1", n_expert=4),
    "litgpt/latent": partial(
        _litgpt,
        "Llama-2-7b-hf",
        n_query_groups=4,
        latent_attention=_LATENT | {"v_head_dim": 16},
        rope_interleave=True,
    ),
    "torchtune/llama2": partial(_torchtune, "llama2"),
    "torchtune/llama3_2": partial(_torchtune, "llama3_2"),
    "torchtune/llama3_lora": partial(_torchtune, "llama3", "lora_llama3", **_LORA),
    "torchtune/mistral": partial(_torchtune, "mistral"),
    "torchtune/gemma": partial(_torchtune, "gemma", head_dim=16, num_kv_heads=1),
    "torchtune/gemma2": partial(_torchtune, "gemma2", head_dim=16),
    "torchtune/phi3": partial(_torchtune, "phi3"),
    "torchtune/qwen2": partial(_torchtune, "qwen2"),
    "torchtune/clip_rope": partial(_torchtune_clip, use_rope=True),
    "x_transformers/rotary": partial(_x, rotary_pos_emb=True),
    "x_transformers/llama": partial(
        _x,
        rotary_pos_emb=True,
        rotary_emb_dim=16,
        use_rmsnorm=True,
        ff_glu=True,
        ff_swish=True,
        attn_kv_heads=2,
    ),
    "x_transformers/xpos": partial(_x, rotary_xpos=True),
    "x_transformers/qk_norm": partial(_x, "Encoder", rotary_pos_emb=True, attn_qk_norm=True),
    "x_transformers/memory": partial(_x, rotary_pos_emb=True, attn_num_mem_kv=2),
}
MODELS = PLAIN | ROTARY


def build(name):
    """A model in training mode, and its positional inputs. No weight keeps its initial value."""
    model, inputs = MODELS[name]()
    for parameter in model.parameters():
        usable = parameter.data.abs() < 1e3  # some are left as `torch.empty` gave them
        parameter.data = parameter.data.where(usable, 0) + 0.05 * torch.randn_like(parameter)
    return model.train(), inputs
