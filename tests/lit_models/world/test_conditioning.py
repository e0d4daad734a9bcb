"""Text, dropout, guidance and the averaged weights."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from litloom.lit_models import TextEncoder, UserError, WorldModel
from support.running import assert_identical, plain_trainer
from support.wan import save_text_encoder
from support.world import random_batch, random_model


def with_text(batch):
    size = len(batch["video"])
    return batch | {"text": torch.randn(size, 4, 6).double(), "text_mask": (torch.arange(4) < 3).expand(size, -1)}


def test_text_counts_and_its_padding_does_not():
    batch = with_text(random_batch(3))
    model = random_model(batch, sampling_steps=1)
    padded, changed = batch["text"].clone(), batch["text"].clone()
    padded[:, 3], changed[:, 2] = 9, 9
    assert torch.equal(model(batch | {"text": padded}), model(batch))
    assert not torch.allclose(model(batch | {"text": changed}), model(batch))


def test_captions_train_like_their_cached_embeddings_and_the_encoder_stays_out_of_the_checkpoint():
    save_text_encoder("t5")
    samples = [{"video": torch.randn(3, 2, 2, 2), "caption": text} for text in ("pick the cube", "valid")]
    embedded = TextEncoder("t5")([sample["caption"] for sample in samples])
    cached = [{"video": s["video"], "text": t, "text_mask": m} for s, t, m in zip(samples, *embedded[:2], strict=True)]
    models = []
    for data in (cached, samples):
        torch.manual_seed(0)
        models.append(WorldModel(text_encoder="t5", warmup_steps=1, lr=0.01, sampling_steps=1))
        trainer = plain_trainer(max_steps=3)
        trainer.fit(models[-1], DataLoader(data, batch_size=2))
    assert_identical(models[0].network.state_dict(), models[1].network.state_dict())
    trainer.save_checkpoint("model.ckpt")
    assert {key.split(".")[0] for key in torch.load("model.ckpt")["state_dict"]} == {"network", "normalizer"}
    batch = next(iter(DataLoader(samples, batch_size=2)))
    assert torch.equal(WorldModel.from_pretrained("model.ckpt")(batch), models[1](batch))
    save_text_encoder("t5", seed=1)
    with pytest.raises(UserError, match="another text encoder"):
        WorldModel.from_pretrained("model.ckpt")(batch)


def test_dropout_takes_its_share_of_the_clips():
    batch, seen = with_text(random_batch(2, size=600)), []
    model = random_model(batch, caption_dropout=0.2, action_dropout=0.5)
    model.network.register_forward_pre_hook(lambda _, args: seen.append(args[2]))
    plain_trainer(max_steps=1, precision="64-true").fit(model, DataLoader([batch], batch_size=None))
    empty, steered = seen[0].text_mask.sum(1) == 1, seen[0].steered
    assert [share.double().mean().item() for share in (empty, steered, empty & steered)] == pytest.approx(
        [0.2, 0.5, 0.1], abs=0.05
    )
    assert torch.equal(seen[0].text[empty, 0], model.normalizer.empty_text.expand(int(empty.sum()), -1))


def test_guidance_moves_away_from_what_training_dropped():
    batch = with_text(random_batch(4))
    other = with_text(random_batch(4)) | {"video": batch["video"]}
    model = random_model(batch, caption_dropout=0.1, action_dropout=0.1)

    def sample(controls, guidance):
        return torch.cat(list(model.rollout(batch["video"][:, :1], 4, controls, steps=1, guidance=guidance)), 1)

    free, plain = sample(batch, 0), sample(batch, 1)
    torch.testing.assert_close(free, sample(other, 0))
    assert not torch.allclose(free, plain)
    torch.testing.assert_close(sample(batch, 3), free + 3 * (plain - free))
    with pytest.raises(UserError, match="caption_dropout or action_dropout"):
        next(random_model(batch).rollout(batch["video"][:, :1], 4, batch, guidance=2))


def test_sampling_gives_memory_the_least_noise_that_training_did():
    batch, seen = random_batch(6), []
    model = random_model(batch, memory_noise=(0.2, 0.5), clean_timestep=14, sampling_steps=1)
    model.network.register_forward_pre_hook(
        lambda _, args, named: seen.append([x.clone() for x in args[:2]]) if named else None, with_kwargs=True
    )
    video = model(batch)
    ((latents, timestep),) = seen
    assert timestep[0].tolist() == [14, 200, 200, 200]
    assert torch.equal(latents[:, 0], batch["video"][:, 0])
    assert ((latents - 0.8 * video[:, :4])[:, 1:] / 0.2).std().item() == pytest.approx(1, abs=0.2)


def test_the_average_follows_its_formula_and_is_what_samples():
    class Average(Callback):
        def on_train_start(self, trainer, module):
            self.value = module.network.proj_out.weight.detach().clone()

        def on_train_batch_end(self, trainer, module, *_):
            decay = min(0.3, (1 + trainer.global_step) / (10 + trainer.global_step))
            self.value = decay * self.value + (1 - decay) * module.network.proj_out.weight.detach()

    batch, average = {"video": torch.randn(2, 3, 2, 2, 2)}, Average()
    model = WorldModel(ema_decay=0.3, lr=0.05, warmup_steps=1, sampling_steps=1)
    plain_trainer(max_steps=5, callbacks=[average]).fit(model, DataLoader([batch], batch_size=None))
    torch.testing.assert_close(model.ema.proj_out.weight, average.value)
    before = model(batch)
    model.network.proj_out.weight.data.zero_()
    assert torch.equal(model(batch), before)
