"""`normfuse try` on folders: diffusers' models, and what it cannot load."""

import json
import re
import shutil
import sys
from functools import partial

import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import errors
from test_cli import brief, largest_difference, normfuse  # noqa: F401

from normfuse.tools.bench import diffusion, loading

WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "in_channels": 4}
JOINT = {"joint_attention_dim": 12, "pooled_projection_dim": 10, **HEADS}
unet = partial(
    diffusers.UNet2DModel, 8, **WIDTHS,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("UpBlock2D",) * 2,
)  # fmt: skip
conditional = partial(
    diffusers.UNet2DConditionModel, sample_size=8, cross_attention_dim=12, attention_head_dim=2,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **WIDTHS,
)  # fmt: skip
CODERS = {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    **WIDTHS,
}
vae = partial(diffusers.AutoencoderKL, sample_size=16, **CODERS)
pixart = partial(diffusers.PixArtTransformer2DModel, sample_size=8, cross_attention_dim=16, **HEADS)
flux = partial(
    diffusers.FluxTransformer2DModel, num_single_layers=1, axes_dims_rope=(2, 2, 4), **JOINT
)
MODELS = {
    "unet": unet,
    "conditional": conditional,
    "vae": vae,
    "dit": partial(diffusers.DiTTransformer2DModel, sample_size=8, **HEADS),
    "pixart": partial(pixart, caption_channels=12),
    "sd3": partial(
        diffusers.SD3Transformer2DModel, 8, caption_projection_dim=16, out_channels=4, **JOINT
    ),
    "flux": flux,
}
VARIATIONS = {
    "labels": partial(unet, num_class_embeds=3),
    "learned times": partial(unet, time_embedding_type="learned", num_train_timesteps=10),
    "fourier": partial(unet, time_embedding_type="fourier", class_embed_type="identity"),
    "no size": partial(conditional, sample_size=None, class_embed_type="timestep"),
    "oblong": partial(conditional, sample_size=(5, 12), cross_attention_dim=(12, 12)),
    "sdxl": partial(
        conditional, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=34, time_cond_proj_dim=6,
    ),
    "unclip": partial(
        conditional, class_embed_type="projection", projection_class_embeddings_input_dim=6
    ),
    "projected text": partial(
        conditional, encoder_hid_dim=20, addition_embed_type="text", addition_embed_type_num_heads=2
    ),
    "vq": partial(diffusers.VQModel, sample_size=16, **CODERS),
    "dc": partial(
        diffusers.AutoencoderDC, latent_channels=4,
        encoder_block_out_channels=(4, 8), decoder_block_out_channels=(4, 8),
        encoder_layers_per_block=(1, 1), decoder_layers_per_block=(1, 1),
        encoder_qkv_multiscales=((), ()), decoder_qkv_multiscales=((), ()),
    ),
    "pixart's sizes": partial(
        pixart, num_attention_heads=3, cross_attention_dim=24, use_additional_conditions=True
    ),
    "sana": partial(
        diffusers.SanaTransformer2DModel, sample_size=8, caption_channels=12, **HEADS,
        num_cross_attention_heads=2, cross_attention_head_dim=8, cross_attention_dim=16,
    ),
    "guided flux": partial(flux, guidance_embeds=True),
    "first dit": partial(
        diffusers.Transformer2DModel, sample_size=8, patch_size=2, norm_type="ada_norm_zero",
        num_embeds_ada_norm=10, **HEADS,
    ),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(diffusion, "_LATENT_SIDE", 16)
    monkeypatch.setattr(diffusion, "_IMAGE_SIDE", 32)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    levels = {each: each.logging.get_verbosity() for each in (transformers, diffusers)}
    yield
    for library, level in levels.items():
        library.logging.set_verbosity(level)


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [(), pytest.param(("--train", "--dtype", "bfloat16"), marks=pytest.mark.slow)],
    ids=["inference", "training"],
)
def test_a_diffusers_model(name, options, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    output = normfuse("try", tmp_path, *options)
    largest = float(re.search(r"largest output +([\d.]\S*)", output)[1])
    assert largest_difference(output) < largest * (0.1 if options else 1e-4)
    assert " fused" in output and ("saved for backward" in output) == bool(options)


@pytest.mark.parametrize("name", VARIATIONS)
def test_inputs_follow_the_configuration(name, tmp_path):
    VARIATIONS[name]().save_pretrained(tmp_path)
    work = loading.pretrained(str(tmp_path), torch.bfloat16)
    y = work.run(work.model)
    assert len(y) == 2 and y.dtype == torch.bfloat16 and y.isfinite().all()


def refusal(*arguments):
    (line,) = normfuse("try", *arguments, status=1).splitlines()
    assert line.startswith("normfuse: cannot load ")
    return line


def test_a_pipeline_names_its_models(tmp_path):
    parts = MODELS["dit"](), vae(), diffusers.DDIMScheduler()
    diffusers.DiTPipeline(*parts).save_pretrained(tmp_path)
    assert refusal(tmp_path).endswith(f"folder, {tmp_path}/transformer or {tmp_path}/vae")
    assert "--unpad is for text models" in refusal(tmp_path / "vae", "--unpad")
    assert "it has no config.json" in refusal(tmp_path / "scheduler")


def test_each_library_is_needed_only_for_its_models(tmp_path, bert, monkeypatch):
    vae().save_pretrained(tmp_path / "vae")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "diffusers", None)
        assert refusal(tmp_path / "vae").endswith("pip install diffusers")
        assert type(loading.pretrained(str(bert)).model) is transformers.BertModel
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert refusal(bert).endswith("pip install transformers")
    assert type(loading.pretrained(str(tmp_path / "vae")).model) is diffusers.AutoencoderKL


def small_bert(tokens=8):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=tokens, num_hidden_layers=1, **sizes)
    )


@pytest.fixture
def bert(tmp_path):
    small_bert().save_pretrained(folder := tmp_path / "bert")
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the a it".split()
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    return folder


def removing(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


def configured(**config):
    return writing("config.json", json.dumps(config))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "there is no such folder"),
        (removing("token*"), "it has no tokenizer"),
        (writing("tokenizer.json", "{"), "its tokenizer does not work"),
        (lambda f: small_bert(4).save_pretrained(f), "has 8 tokens, and the model only 4"),
        (removing("*.safetensors"), "weights do not load"),
        (writing("model.safetensors", "version https://git-lfs"), "weights do not load"),
        (removing("config.json"), "it has no config.json"),
        (writing("config.json", "{"), "its config.json cannot be read"),
        (writing("config.json", "[]"), "holds no JSON object"),
        (configured(), "names no model of transformers or diffusers"),
        (configured(model_type="bart2"), "its model_type is 'bart2', which transformers"),
        (configured(model_type="own", auto_map={}), "it needs code of its own"),
        (configured(_class_name="ControlNetModel"), "ControlNetModel, expected one of UNet2D"),
        (configured(_class_name="AutoencoderKL"), "weights do not load"),
        (
            lambda f: conditional(encoder_hid_dim=4, addition_embed_type="image").save_pretrained(
                f
            ),
            "no sample inputs can be made for it: its addition_embed_type is 'image'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_spoilt_folder(bert, spoil, message):
    spoil(bert)
    assert message in refusal(bert)


def test_a_file_or_the_folder_above(bert):
    assert "it is a file, expected the folder" in refusal(bert / "model.safetensors")
    assert refusal(bert.parent).endswith(f"{bert} has one")


def test_a_lora_adapter(bert, tmp_path):
    config = peft.LoraConfig(target_modules=["query"])
    peft.get_peft_model(transformers.AutoModel.from_pretrained(bert), config).save_pretrained(
        folder := tmp_path / "adapter"
    )
    assert f"a LoRA adapter and no whole model: give its base model, '{bert}'" in refusal(folder)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    assert "lora_A" in str(loading.pretrained(str(folder)).model)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.RepositoryNotFoundError, "no such folder, and the Hub shows no model of that name"),
        (errors.LocalEntryNotFoundError, "no such folder, and the Hub is out of reach"),
        (errors.GatedRepoError, "it is gated"),
        (errors.EntryNotFoundError, "it has no config.json"),
    ],
)
def test_a_name_that_the_hub_does_not_serve(kind, message, monkeypatch):
    def download(*_):
        raise kind.__new__(kind)  # whose constructor wants a real response

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert message in refusal("checkpoints/brt")
