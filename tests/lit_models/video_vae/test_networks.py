import pytest
import torch

from litloom.lit_models import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, UserError, VideoVAE
from litloom.lit_models.video_vae.causal import CausalConv3d, Upsample
from litloom.lit_models.video_vae.stream import Stream


@pytest.fixture(params=["light", "published"])
def model(request):
    light = request.param == "light"
    network = LightAutoencoder(width=8) if light else CausalAutoencoder(4, (4, 8, 8, 8), 1, 1, groups=2)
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
        discriminator.check_size(32, 32)


def test_pieces_equal_a_whole_pass(model):
    video = torch.rand(2, 3, 41, 16, 24) * 2 - 1
    latents = model.encode(video)
    assert latents.shape == (2, 4, 1 + 40 // model.time_stride, 16 // model.space_stride, 24 // model.space_stride)
    torch.testing.assert_close(latents, model.network.encoder(video, Stream())[:, :4], rtol=0, atol=1e-4)
    torch.testing.assert_close(model.decode(latents), model.network.decoder(latents, Stream()), rtol=0, atol=1e-4)
    assert model.decode(latents).shape == video.shape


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
