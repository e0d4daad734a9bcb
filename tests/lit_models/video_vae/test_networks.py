import numpy as np
import pytest
import torch

from litloom.lit_models import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, UserError, VideoVAE
from litloom.lit_models.core.training.blocks import checkpoint_activations
from litloom.lit_models.video_vae.causal import CausalConv3d, Upsample
from litloom.lit_models.video_vae.stream import Stream
from litloom.lit_models.video_vae.tiling import tile_starts, tiled
from support.wan import small_wan


@pytest.fixture(params=["light", "published", "wan"])
def model(request):
    network = CausalAutoencoder(4, (4, 8, 8, 8), 1, 1, groups=2)
    network = {"light": LightAutoencoder(width=8), "published": network, "wan": small_wan()}[request.param]
    for parameter in network.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    return VideoVAE(network).requires_grad_(False)


def test_the_published_networks_have_the_published_sizes():
    with torch.device("meta"):
        network, discriminator = CausalAutoencoder(), PatchDiscriminator()
        moments = network.encoder(torch.empty(1, 3, 17, 256, 256), Stream())
        assert moments.shape == (1, 32, 3, 32, 32)
        assert network.decoder(moments[:, :16], Stream()).shape == (1, 3, 17, 256, 256)
        assert discriminator(torch.empty(1, 3, 2, 256, 256)).shape == (2, 1, 14, 14)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 335
    with pytest.raises(UserError, match="at least 48 pixels"):
        discriminator.check_size(1, 32, 32)


def test_the_3d_discriminator_needs_twelve_frames_or_an_image():
    with torch.device("meta"):
        discriminator = PatchDiscriminator(dims=3)
        for frames, steps in ((12, 1), (17, 3), (1, 1)):
            discriminator.check_size(frames, 256, 256)
            assert discriminator(torch.empty(2, 3, frames, 256, 256)).shape == (2, 1, steps, 14, 14)
    with pytest.raises(UserError, match="at least 12 frames, and these have 9"):
        discriminator.check_size(9, 256, 256)


def test_pieces_equal_a_whole_pass(model):
    video = torch.rand(2, 3, 41, 16, 24) * 2 - 1
    latents = model.encode(video)
    assert latents.shape == (2, 4, 1 + 40 // model.time_stride, 16 // model.space_stride, 24 // model.space_stride)
    torch.testing.assert_close(latents, model.network.encoder(video, Stream(whole=True))[:, :4], rtol=0, atol=1e-4)
    torch.testing.assert_close(
        model.decode(latents), model.network.decoder(latents, Stream(whole=True)), rtol=0, atol=1e-4
    )
    assert model.decode(latents).shape == video.shape


def test_a_lone_first_latent_decodes_as_it_does_in_training_and_the_stream_goes_on():
    decoder, latents, stream = LightAutoencoder(width=8).decoder, torch.randn(2, 4, 3, 3, 5), Stream()
    expected = decoder(latents, Stream())
    with torch.no_grad():
        pieces = [decoder.eval()(piece, stream) for piece in latents.split(1, dim=2)]
    torch.testing.assert_close(torch.cat(pieces, dim=2), expected)


def test_later_frames_never_change_earlier_ones(model):
    f, video = model.time_stride, torch.rand(1, 3, 17, 16, 16)
    changed = torch.cat([video[:, :, : f + 1], torch.rand(1, 3, 16 - f, 16, 16)], dim=2)
    ours, theirs = model.encode(video), model.encode(changed)
    assert torch.equal(ours[:, :, :2], theirs[:, :, :2])
    assert not torch.equal(ours[:, :, 2], theirs[:, :, 2])
    assert torch.equal(model.decode(ours)[:, :, : f + 1], model.decode(theirs)[:, :, : f + 1])
    torch.testing.assert_close(ours[:, :, :1], model.encode(video[:, :, :1]), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 3, 16, 16, 16), "not 16"), ((1, 3, 1, 16, 18), "16×18"), ((1, 9, 3, 16, 16), "B,3,T")]
)
def test_a_shape_that_would_lose_frames_or_pixels_is_refused(model, shape, message):
    with pytest.raises(UserError, match=message):
        model.encode(torch.zeros(shape))


@pytest.mark.parametrize("stride", [(1, 1, 1), (2, 1, 1), (1, 2, 2)])
def test_a_causal_convolution_pads_two_zero_frames_in_front(stride):
    conv, x = CausalConv3d(2, 3, stride=stride), torch.randn(1, 2, 5, 4, 4)
    padded = torch.nn.functional.pad(x, (1, 1, 1, 1, 2, 0))
    torch.testing.assert_close(conv(x), torch.nn.functional.conv3d(padded, conv.weight, conv.bias, stride))


def test_channels_unfold_into_time_and_the_first_frame_is_dropped():
    layer, seen = Upsample(3), []
    layer.time.register_forward_hook(lambda _, __, output: seen.append(output))
    video = layer(torch.randn(1, 3, 3, 2, 2), Stream())
    assert video.shape == (1, 3, 5, 4, 4)
    for frame in range(1, 6):
        assert torch.equal(video[:, :, frame - 1], seen[0][:, frame % 2 :: 2, frame // 2])


def test_the_fingerprint_covers_the_encoder_alone(model):
    before = model.fingerprint()
    model.network.decoder.last_layer.bias.add_(1)
    assert model.fingerprint() == before
    next(model.network.encoder.parameters()).flatten()[0] += 1e-3
    assert model.fingerprint() != before


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_flow_across_the_pieces_of_a_frozen_decoder(model, recompute):
    if recompute:
        checkpoint_activations(model.network)
    latents = torch.randn(1, 4, 6, 2, 2, requires_grad=True)
    videos = model.decode(latents), model.network.decoder(latents, Stream(whole=True))
    ours, whole = (torch.autograd.grad(video.square().sum(), latents)[0] for video in videos)
    assert (ours - whole).norm() < 1e-4 * whole.norm()


@pytest.mark.parametrize("frames", [1, 2, 16, 20])
def test_reconstructing_pads_any_length_and_size_and_cuts_nothing(model, frames):
    video = torch.rand(1, 3, 25, 16, 16)
    assert model(video[:, :, :frames, :13, :10]).shape == (1, 3, frames, 13, 10)
    held = torch.cat([video[:, :, :frames], video[:, :, frames - 1 : frames].repeat(1, 1, 25 - frames, 1, 1)], dim=2)
    expected = model.decode(model.encode(held))[:, :, :frames]
    torch.testing.assert_close(model(video[:, :, :frames]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_tiles_of_a_network_without_a_field_of_view_join_exactly(seed):
    height, width, *tile, scale = np.random.default_rng(seed).integers([1, 1, 4, 4, 1], [30, 30, 12, 12, 4]).tolist()
    x = torch.randn(1, 2, 2, height, width)

    def enlarge(x, stream):
        assert x.shape[-2:] == (min(tile[0], height), min(tile[1], width))
        return x.repeat_interleave(scale, 3).repeat_interleave(scale, 4)

    large = tiled(enlarge, x, Stream(), tile, (1, scale))
    torch.testing.assert_close(large, x.repeat_interleave(scale, 3).repeat_interleave(scale, 4))
    shrunk = tiled(lambda x, stream: x[..., ::scale, ::scale], large, Stream(), tile, (scale, 1))
    torch.testing.assert_close(shrunk, x)


def test_neighbours_cross_fade_linearly_over_a_quarter_of_a_tile():
    assert tile_starts(640, 256) == [0, 192, 384]
    x = torch.arange(28.0).expand(1, 1, 1, 1, 28)
    faded = tiled(lambda x, stream: x[..., :1].expand_as(x), x, Stream(), (16, 16), (1, 1))
    assert faded.flatten().tolist() == pytest.approx([0] * 12 + [1.5, 4.5, 7.5, 10.5] + [12] * 12)


def test_tiles_stream_and_are_causal_and_a_corner_is_its_own_tiles(model):
    s = model.space_stride
    video, tile = torch.rand(1, 3, 25, 5 * s, 9 * s), (4 * s, 6 * s)
    latents = model.encode(video, tile)
    whole = tiled(model.network.encoder, video, Stream(whole=True), (4, 6), (s, 1))[:, :4]
    torch.testing.assert_close(latents, whole, rtol=0, atol=1e-4)
    torch.testing.assert_close(latents[..., :1, :3], model.encode(video[..., : 4 * s, : 6 * s])[..., :1, :3])
    whole = tiled(model.network.decoder, latents, Stream(whole=True), (4, 6), (1, s))
    torch.testing.assert_close(model.decode(latents, tile), whole, rtol=0, atol=1e-4)
    with pytest.raises(UserError, match=f"multiples of {s}"):
        model.encode(video, 4 * s + 1)
