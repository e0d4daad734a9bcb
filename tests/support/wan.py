"""Wan's networks at a small width with random weights, saved in the layouts that they ship in."""

import re

import torch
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
