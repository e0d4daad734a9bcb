import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from litloom.lit_models import LatentEncoder, UserError
from litloom.lit_models.encoding.loading import load_codec
from litloom.lit_models.video_vae.wan_weights import WAN22, WAN22_MEAN
from support.wan import original_vae_keys, plain_latents, wan_vae

WAN21 = {
    "is_residual": False,
    "patch_size": None,
    "in_channels": 3,
    "out_channels": 3,
    "decoder_base_dim": 8,
    "z_dim": 4,
}
SHAPES = {
    "2.2": {},
    "2.2, other widths and statistics": {"dim_mult": [1, 1, 2, 2], "num_res_blocks": 1, "latents_std": [3.0] * 48},
    "2.1": WAN21 | {"latents_mean": [0.1, 0.2, 0.3, 0.4], "latents_std": [1, 2, 3, 4]},
}


def relative_error(ours, theirs):
    assert ours.shape == theirs.shape
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("changes", SHAPES.values(), ids=SHAPES)
def test_frames_clips_and_decoding_equal_diffusers(changes):
    vae, video = wan_vae(**changes), torch.rand(2, 3, 13, 32, 48) * 2 - 1
    vae.save_pretrained("pipeline/vae")
    codec = load_codec("pipeline")
    frames = video[0].transpose(0, 1)
    assert relative_error(codec.encode_frames(frames), plain_latents(vae, frames[:, :, None])[:, :, 0]) < 1e-5
    assert not any(parameter.ndim == 5 for parameter in codec.parameters())
    state = {}
    latents = torch.cat([codec.encode_piece(piece, state) for piece in video.split([5, 8], dim=2)], dim=2)
    assert relative_error(latents, plain_latents(vae, video)) < 1e-5
    assert not any("decoder" in name for name, _ in codec.named_parameters())
    decoded = torch.cat(list(codec.decode_pieces(latents.split(3, dim=2))), dim=2)
    assert relative_error(decoded, vae.decode(vae.encode(video).latent_dist.mode()).sample) < 1e-4


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model", "module", "safetensors"])
def test_the_original_file_is_the_same_vae_as_the_folder(wrapper):
    vae, frames = wan_vae(), torch.rand(2, 3, 16, 32)
    vae.save_pretrained("folder")
    state, name = original_vae_keys(vae), "vae.safetensors" if wrapper == "safetensors" else "vae.pth"
    assert {"encoder.downsamples.1.downsamples.2.time_conv.bias", "decoder.middle.2.residual.6.bias"} <= set(state)
    if wrapper == "safetensors":
        save_file(state, name)
    else:
        torch.save({wrapper: {f"module.{k}": v for k, v in state.items()}, "epoch": 3} if wrapper else state, name)
    file, folder = load_codec(name), load_codec("folder")
    assert file.fingerprint() == folder.fingerprint()
    latents = file.encode_frames(frames)
    assert torch.equal(latents, folder.encode_frames(frames))
    assert torch.equal(*(next(codec.decode_episode([latents], "frames")) for codec in (file, folder)))


def test_the_full_size_is_wans():
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        state = AutoencoderKLWan(**WAN22, base_dim=160, decoder_base_dim=256).state_dict()
    assert (len(state), sum(tensor.numel() for tensor in state.values())) == (196, 704_688_668)


def test_a_folder_without_statistics_gets_wan22s_not_diffusers_defaults():
    wan_vae().save_pretrained("folder")
    config = json.loads(Path("folder/config.json").read_text())
    Path("folder/config.json").write_text(json.dumps(config | {"latents_mean": [0] * 16, "latents_std": [1] * 16}))
    assert load_codec("folder").mean.flatten().tolist() == pytest.approx(WAN22_MEAN)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("encoder.head.0.gamma", None, "encoder.norm_out.gamma is missing"),
        ("encoder.conv1.weight", torch.zeros(9, 12, 3, 3, 3), r"conv_in.weight is \[9, 12, 3, 3, 3\], not \[8,"),
        ("encoder.conv1.weight", torch.zeros(96, 3, 3, 3, 3), "Wan2.1's VAE"),
    ],
)
def test_loading_is_strict(key, tensor, message):
    state = original_vae_keys(wan_vae()) | {key: tensor}
    torch.save({key: tensor for key, tensor in state.items() if tensor is not None}, "vae.pth")
    with pytest.raises(UserError, match=message) as caught:
        load_codec("vae.pth")
    assert key.partition(".")[2] in str(caught.value) or "2.1" in message


def test_encoding_needs_no_decoder_and_bf16_stays_close():
    state = original_vae_keys(wan_vae())
    torch.save({key: tensor for key, tensor in state.items() if not key.startswith("decoder")}, "vae.pth")
    batch = {"frames": torch.rand(3, 3, 32, 32), "mode": "frames"}
    exact, fast = (LatentEncoder("vae.pth", precision).predict_step(batch, 0) for precision in ("32", "bf16"))
    assert 1e-4 < relative_error(fast, exact) < 0.03
