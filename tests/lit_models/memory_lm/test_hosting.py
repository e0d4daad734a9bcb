"""`build` and `loss`: both language models inside someone else's LightningModule, or in a plain loop."""

import copy
import random
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from litloom.datamodules import TextDataModule
from litloom.lit_models import KNNLM, FrozenLM
from litloom.lit_models.memory_lm.knn import examples
from support.memory import save_backbone, small_model
from support.running import assert_identical, plain_trainer


def knn_lm():
    return KNNLM(FrozenLM(save_backbone("./hub")), top_k=8, gradient_clip_val=None, lr=0.0)


def memory_lm():
    return small_model(gradient_clip_val=None, memory_clip_val=None, lr=0.0, importance_interval=2, max_memory_age=3)


def windows(count):
    """Consecutive windows of four documents."""
    text = torch.randint(8, (4, 15 * count + 1))
    batches = []
    for start in range(0, 15 * count, 15):
        ids = text[:, start : start + 16]
        labels = ids.clone()
        labels[0, 5:9] = -100
        place = {"document": torch.arange(4), "start": torch.full((4,), start), "in_order": True}
        batches.append({"input_ids": ids, "labels": labels, **place})
    return batches


def gradients(model):
    return {name: one.grad.clone() for name, one in model.named_parameters() if one.grad is not None}


class Gradients(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(gradients(module))


class Host(LightningModule):
    def __init__(self, part):
        super().__init__()
        self.part = part
        self.losses = []

    def training_step(self, batch):
        loss = self.part.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.part.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


@pytest.mark.parametrize("make", [knn_lm, memory_lm])
def test_loss_gives_the_gradients_of_our_own_training_step_at_every_update(make):
    own = make().train()
    part = copy.deepcopy(own)
    batches = windows(6)
    spy = Gradients()
    trainer = plain_trainer(max_steps=6, callbacks=[spy], limit_val_batches=0)
    trainer.fit(own, DataLoader(batches, batch_size=None))

    part.seed = own.seed
    part.build(batches[0])
    for batch, expected in zip(batches, spy.seen, strict=True):
        part.zero_grad()
        part.loss(batch).backward()
        torch.testing.assert_close(gradients(part), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("make", [knn_lm, memory_lm])
def test_a_host_learns_with_validation_on_the_same_rows(make):
    part = make()
    batches = windows(1)
    part.build(batches[0])
    host = Host(part)
    loader = DataLoader(batches, batch_size=None)
    plain_trainer(max_epochs=12, num_sanity_val_steps=1).fit(host, loader, loader)
    assert host.losses[-1] < host.losses[0] - 0.02


def test_memories_are_written_after_a_backward_pass_and_never_without_gradients():
    model = memory_lm()
    first, second, third = windows(3)
    (model.loss(first) + model.loss(second)).backward()
    assert model.reservoir.seen == 0

    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        model.loss(third)
    assert_identical(dict(model.state_dict()), dict(before))

    model.loss(third)
    assert model.reservoir.seen == 8
    assert all(bank.occupied.any() for bank in model.network.banks)


def test_a_batch_without_a_token_to_predict_has_a_loss_of_zero():
    loss = knn_lm().loss({"input_ids": torch.tensor([[1, 0]]), "attention_mask": torch.tensor([[1, 0]])})
    loss.backward()
    assert loss == 0


def test_cached_neighbours_are_bounded_and_do_not_outlive_the_backbones_weights(monkeypatch):
    model = knn_lm()
    other = knn_lm()
    (batch,) = windows(1)
    expected = other.loss(batch)
    model.loss(batch)
    model.load_state_dict(other.state_dict())
    assert model.loss(batch) == expected

    monkeypatch.setattr(examples, "CACHED_TOKENS", 40)
    model.load_state_dict(other.state_dict())
    assert model.loss(batch) == expected
    assert len(model._examples._rows) == 2


def test_text_data_follows_the_model_that_a_host_holds():
    Path("book.txt").write_text("".join(random.Random(0).choices("abc ", k=400)))
    part = small_model("gpt2")
    data = TextDataModule("book.txt", batch_size=2)
    plain_trainer(max_steps=2, limit_val_batches=0).fit(Host(part), datamodule=data)
    tokens, _ = data.train_dataloader().data.source.read(0, 0, 400)
    assert tokens.tolist() == part.tokenizer.encode(Path("book.txt").read_text())
