import pytest
import torch

from litloom.lit_models import UserError, WorldModel, WorldTransformer
from litloom.lit_models.world.batch import Controls, InputSpec, KVCache
from litloom.lit_models.world.data.summary import DataSummary
from litloom.lit_models.world.networks.kv_cached import ReusedKVCache
from litloom.lit_models.world.networks.transformer import network as transformer
from litloom.lit_models.world.networks.transformer.positions import Projections, transform
from support.world import random_batch, random_model, rigid


def run(model, batch):
    timestep = torch.full(batch["video"].shape[:2], 300.0)
    return model.network(batch["video"], timestep, model.normalizer.controls(batch))


def test_it_is_wans_network_and_its_new_branches_start_at_zero():
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 24, "num_layers": 2, "freq_dim": 8}
    wan = WanTransformer3DModel(in_channels=3, out_channels=3, text_dim=6, **sizes).eval()
    ours = WorldTransformer(**sizes, label_embedding="sinusoid")
    ours.adapt(InputSpec(3, action_labels=True, cameras=True))
    for block in wan.blocks:  # Without text, cross-attention adds nothing.
        torch.nn.init.zeros_(block.attn2.to_out[0].weight)
        torch.nn.init.zeros_(block.attn2.to_out[0].bias)
    missing, unexpected = ours.load_state_dict(wan.state_dict(), strict=False)
    assert all("action_embedder" in key or "to_out_prope" in key for key in missing)
    assert all("attn2" in key or "norm2" in key or "text_embedder" in key for key in unexpected)
    batch, latents = random_batch(3, labels=True), torch.randn(2, 3, 3, 4, 6)
    controls = Controls(batch["action"], batch["w2c"].float(), batch["intrinsic"].float())
    expected = wan(latents.transpose(1, 2), torch.tensor([300.0, 20.0]), torch.zeros(2, 1, 6)).sample.transpose(1, 2)
    output = ours(latents, torch.tensor([[300.0], [20.0]]).expand(2, 3), controls)
    torch.testing.assert_close(output, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_only_relative_poses_matter(seed):
    torch.manual_seed(seed)
    batch = random_batch(4)
    model = random_model(batch)
    moved = batch | {"w2c": batch["w2c"] @ rigid(2, 1, distance=100)}
    torch.testing.assert_close(run(model, moved), run(model, batch), rtol=0, atol=1e-10)
    assert (run(model, batch | {"w2c": rigid(2, 4)}) - run(model, batch)).abs().max() > 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_a_projection_and_its_inverse_cancel(seed):
    torch.manual_seed(seed)
    batch, x = random_batch(3), torch.randn(2, 6, 2, 8, dtype=torch.float64)
    cameras = Projections.of(batch["w2c"], batch["intrinsic"], centre=1)
    torch.testing.assert_close(transform(transform(x, cameras.inverse), cameras.matrix), x)


def test_actions_are_normalised_and_a_constant_one_stays_finite():
    model = WorldModel()
    statistics = {"action_mean": torch.tensor([1.0, 5.0]), "action_std": torch.tensor([2.0, 0.0])}
    model.adapt(DataSummary(InputSpec(3, action_dim=2), statistics))
    batch = {"video": torch.zeros(1, 2, 3, 2, 2), "action": torch.tensor([[[9.0, 9.0], [5.0, 5.5]]])}
    controls = model.normalizer.controls(batch | {"action_mask": torch.tensor([[False, True]])})
    assert controls.action.tolist() == [[[0, 0], [2, 0.5]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": None}, "action vectors of width 5"),
        ({"action": torch.zeros(2, 3, 5)}, r"action is \[2, 3, 5\]"),
        ({"action": torch.zeros(2, 4)}, "integer labels"),
        ({"w2c": None, "intrinsic": None}, "camera poses"),
        ({"intrinsic": None}, "only one of w2c and intrinsic"),
        ({"video": torch.zeros(2, 4, 9, 3, 4)}, "3 channels, but the data's have 9"),
        ({"video": torch.zeros(2, 4, 9)}, r"\[B,T,C,H,W\]"),
    ],
)
def test_a_batch_that_does_not_suit_the_model_is_refused(change, message):
    batch = random_batch(4)
    with pytest.raises(UserError, match=message):
        random_model(batch).normalizer.controls(batch | change)


@pytest.mark.parametrize("limit", [0, 2**30])
@pytest.mark.parametrize("cameras", [False, True])
@torch.no_grad()
def test_a_reused_kv_cache_changes_no_result_and_embeds_the_text_once(monkeypatch, cameras, limit):
    monkeypatch.setattr(transformer, "MAX_STATIC_BYTES", limit)
    network, batch, embeddings = WorldTransformer(), random_batch(4, labels=True), []
    network.adapt(InputSpec(3, action_labels=True, cameras=cameras, text_dim=5))
    for parameter in network.double().parameters():
        parameter.normal_(std=0.3)
    text = torch.randn(2, 3, 5).double(), torch.ones(2, 3, dtype=torch.bool)
    controls = Controls(batch["action"], batch["w2c"], batch["intrinsic"], None, *text)
    first, second = controls.frames(slice(2)), controls.frames(slice(2, 4))

    def noisy():
        return torch.randn(2, 2, 3, 4, 6).double(), 1000 * torch.rand(2, 2).double()

    plain = [KVCache(network(*noisy(), first, remember=True), first)]
    other_prompt = second._replace(text=-second.text)
    passes = [(*noisy(), own) for own in (second, second, second, other_prompt)]
    expected = [network(*inputs, plain, remember=number == 2) for number, inputs in enumerate(passes)]
    network.condition_embedder["text_embedder"].register_forward_hook(lambda *_: embeddings.append(1))
    reused = ReusedKVCache(plain)
    found = [network(*inputs, reused, remember=number == 2) for number, inputs in enumerate(passes)]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    assert len(embeddings) == (2 if limit else 4)
