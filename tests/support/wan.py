"""Wan's networks at a small width with random weights, saved in the layouts that they ship in."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from litloom.lit_models.video_vae.wan_weights import WAN22

WORDS = ["<pad>", "</s>", "<unk>", *(f"▁{w}" for w in ["pick", "place", "the", "cube", "valid", "&", "café", "Pick"])]


def shaken(network):
    """Gains start at 1 and biases near 0, where a mix-up between them would go unseen."""
    for parameter in network.parameters():
        if parameter.numel() == max(parameter.shape):
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return network.requires_grad_(False).eval()


def wan_vae(seed=0, **changes):
    from diffusers import AutoencoderKLWan

    torch.manual_seed(seed)
    return shaken(AutoencoderKLWan(**WAN22 | {"base_dim": 8, "decoder_base_dim": 12} | changes))


def small_wan():
    """Wan2.1's design, which has no patches and no shortcuts between stages."""
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1)


def plain_latents(vae, video):
    mean, std = (torch.tensor(values).view(-1, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    return (vae.encode(video).latent_dist.mode() - mean) / std


def original_vae_keys(vae):
    """The state as Wan2.2_VAE.pth names it."""
    parts = {
        "post_quant_conv": "conv2",
        "quant_conv": "conv1",
        "conv_in": "conv1",
        "norm_out": "head.0",
        "conv_out": "head.2",
        "mid_block.resnets.0": "middle.0",
        "mid_block.attentions.0": "middle.1",
        "mid_block.resnets.1": "middle.2",
        "downsampler": "downsamples.2",
        "upsampler": "upsamples.3",
        "down_blocks": "downsamples",
        "up_blocks": "upsamples",
        "norm1": "residual.0",
        "conv1": "residual.2",
        "norm2": "residual.3",
        "conv2": "residual.6",
        "conv_shortcut": "shortcut",
    }
    state = {}
    for key, tensor in vae.state_dict().items():
        key = re.sub("|".join(rf"\b{re.escape(part)}\b" for part in parts), lambda match: parts[match[0]], key)
        state[key.replace("resnets", "downsamples" if key.startswith("encoder") else "upsamples")] = tensor
    return state


def umt5(seed=0):
    from transformers import UMT5Config, UMT5EncoderModel

    torch.manual_seed(seed)
    config = UMT5Config(vocab_size=len(WORDS), d_model=12, d_kv=5, d_ff=14, num_heads=2, num_layers=3)
    network = shaken(UMT5EncoderModel(config))
    network.encoder.embed_tokens.weight = network.shared.weight
    return network


def original_umt5_keys(network):
    state = {"token_embedding.weight": network.shared.weight, "norm.weight": network.encoder.final_layer_norm.weight}
    for number, block in enumerate(network.encoder.block):
        attention, ffn = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        layers = {f"attn.{name}": getattr(attention, name) for name in "qkvo"}
        layers |= {"norm1": block.layer[0].layer_norm, "norm2": block.layer[1].layer_norm}
        layers |= {"ffn.gate.0": ffn.wi_0, "ffn.fc1": ffn.wi_1, "ffn.fc2": ffn.wo}
        layers["pos_embedding.embedding"] = attention.relative_attention_bias
        state |= {f"blocks.{number}.{name}.weight": layer.weight for name, layer in layers.items()}
    return {key: tensor.data for key, tensor in state.items()}


def save_tokenizer(folder, words=WORDS):
    from transformers import PreTrainedTokenizerFast

    rules = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=2))
    rules.pre_tokenizer = pre_tokenizers.Metaspace()
    rules.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_text_encoder(folder, seed=0):
    network = umt5(seed)
    network.save_pretrained(folder)
    return network, save_tokenizer(folder)


def wan_transformer(**changes):
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 2, "freq_dim": 8}
    return shaken(WanTransformer3DModel(**{"in_channels": 48, "out_channels": 48, "text_dim": 12} | sizes | changes))


def narrow_vae():
    return wan_vae(base_dim=2, decoder_base_dim=2)


def save_diffusers_repository(folder):
    """As Wan-AI/Wan2.2-TI2V-5B-Diffusers, whose VAE's config has a key that diffusers ignores."""
    folder = Path(folder)
    wan_transformer().save_pretrained(folder / "transformer")
    narrow_vae().save_pretrained(folder / "vae")
    config = folder / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"clip_output": False}))
    umt5().save_pretrained(folder / "text_encoder")
    save_tokenizer(folder / "tokenizer")
    (folder / "model_index.json").write_text("{}")
    return folder


def original_transformer_keys(network):
    parts = {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "condition_embedder.time_embedder.linear_2": "time_embedding.2",
        "condition_embedder.text_embedder.linear_1": "text_embedding.0",
        "condition_embedder.text_embedder.linear_2": "text_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        ".scale_shift_table": ".modulation",
        "scale_shift_table": "head.modulation",
        "proj_out": "head.head",
        "attn1": "self_attn",
        "attn2": "cross_attn",
        "to_out.0": "o",
        ".to_": ".",
        "norm2": "norm3",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
    }
    state = network.state_dict()
    for old, new in parts.items():
        state = {key.replace(old, new): tensor for key, tensor in state.items()}
    return state


def save_original_repository(folder):
    """The same weights as Wan-AI/Wan2.2-TI2V-5B has them."""
    folder = Path(folder)
    save_tokenizer(folder / "google/umt5-xxl")
    torch.save(original_vae_keys(narrow_vae()), folder / "Wan2.2_VAE.pth")
    torch.save(original_umt5_keys(umt5()), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    tensors = list(original_transformer_keys(wan_transformer()).items())
    for shard in range(3):
        save_file(dict(tensors[shard::3]), folder / f"diffusion_pytorch_model-0000{shard + 1}-of-00003.safetensors")
    config = {"_class_name": "WanModel", "dim": 12, "eps": 1e-6, "ffn_dim": 8, "freq_dim": 8, "in_dim": 48}
    config |= {"model_type": "ti2v", "num_heads": 1, "num_layers": 2, "out_dim": 48, "text_len": 512}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
