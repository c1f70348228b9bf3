"""Small transformers models with random weights."""

import torch
from transformers import AutoConfig, AutoModel

NEARLY_NONE = 1e-12  # takes each dropout path, and drops nothing
SIZES = {
    32: "hidden_size d_model n_embd dim embedding_size pooler_hidden_size image_size emb_dim",
    64: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim vocab_size "
    "moe_intermediate_size word_embed_proj_dim max_position_embeddings dff "
    "shared_expert_intermediate_size shared_intermediate_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers n_layers "
    "n_layer num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_heads n_head encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts rotary_dim",
    8: "head_dim d_kv patch_size",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
SETTINGS = {"esm": {"mask_token_id": 1}, "opt": {"ffn_dim": 48}}


def configuration(kind, p=NEARLY_NONE, **settings):
    defaults = AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    changes = {name: size for name, size in sizes.items() if name in defaults}
    changes |= {n: p for n, v in defaults.items() if "drop" in n and type(v) is float}
    changes |= {n: 0.0 for n in changes if "layerdrop" in n or "path" in n}
    return AutoConfig.for_model(kind, **changes | SETTINGS.get(kind, {}) | settings)


def tiny(kind, auto=AutoModel, p=NEARLY_NONE, attn_implementation=None, **settings):
    config = configuration(kind, p, **settings)
    model = auto.from_config(config, attn_implementation=attn_implementation)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()
