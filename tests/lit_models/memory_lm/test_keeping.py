"""Writing, importance, eviction, consolidation and replay."""

import collections
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from litloom.lit_models.memory_lm.common.batch import prepare_batch
from litloom.lit_models.memory_lm.memory.entries import Entries, MemorySettings
from litloom.lit_models.memory_lm.memory.long_term import LongTermMemory
from litloom.lit_models.memory_lm.memory.replay import Reservoir
from support.memory import small_model
from support.running import checkpoint, history, litloom, plain_trainer


def write(bank, tokens, scores, keys=None, documents=None, **commit):
    tokens = torch.tensor(tokens)
    keys = F.normalize(torch.randn(len(tokens), bank.memory_keys.shape[1]) if keys is None else keys)
    documents = torch.zeros_like(tokens) if documents is None else torch.tensor(documents)
    bank.enqueue(Entries(keys, keys, tokens, documents, torch.arange(len(tokens))), 20 * torch.tensor(scores))
    bank.commit(**commit)


def held(bank):
    return dict(
        zip(
            bank.memory_tokens[bank.occupied].tolist(),
            bank.memory_importance[bank.occupied].exp().tolist(),
            strict=True,
        )
    )


@pytest.mark.parametrize("eviction", ["importance", "fifo"])
@pytest.mark.parametrize("seed", range(10))
def test_a_bank_equals_a_plain_dictionary(eviction, seed):
    torch.manual_seed(seed)
    bank, plain, token = LongTermMemory(7, 4, MemorySettings(eviction=eviction)), {}, 0
    for _ in range(12):
        credit = torch.rand(7) * (torch.rand(7) < 0.3) * bank.occupied
        bank.add_credit(torch.arange(7), credit)
        plain = {key: 0.95 * score + credit[bank.memory_tokens == key].item() for key, score in plain.items()}
        tokens = [-1 if torch.rand(()) < 0.2 else (token := token + 1) for _ in range(torch.randint(1, 11, ()))]
        scores = torch.rand(len(tokens)).add(0.01).tolist()
        write(bank, tokens, scores)
        new = {key: score for key, score in zip(tokens, scores, strict=True) if key >= 0}
        rank = (lambda item: item[1]) if eviction == "importance" else (lambda item: item[0])
        room = 7 - len(plain) + len(plain) // 2 if eviction == "importance" else 7
        new = dict(sorted(new.items(), key=rank)[-room:])
        plain = dict(sorted(plain.items(), key=rank, reverse=True)[: 7 - len(new)]) | new
        assert held(bank) == pytest.approx(plain, rel=1e-4)
        assert bank.active_count() == sum(score / (1 + score) > 0.1 for score in plain.values())


def test_credit_accumulates_until_it_is_applied_and_each_entry_decays_for_its_own_age():
    bank = LongTermMemory(4, 4)
    for token in (1, 2):
        write(bank, [token], [1.0], update_importance=False)
        bank.add_credit(torch.tensor([0]), torch.tensor([0.5]))
    assert held(bank) == {1: 1, 2: 1}
    bank.commit()
    assert held(bank) == pytest.approx({1: 0.95**2 + 1, 2: 0.95})


def test_consolidation_merges_only_near_keys_of_one_token_and_document_and_frees_the_faded():
    a, b = torch.eye(8)[:2]
    keys = torch.stack([a, a + 0.1 * b, a, a, b, -a])
    bank = LongTermMemory(8, 8)
    write(bank, [5, 5, 6, 5, 5, 9], [1.0, 3, 1, 1, 1, 1e-5], keys, documents=[0, 0, 0, 1, 0, 0])
    assert bank.consolidate_memories() == {"merged": 1, "faded": 1, "occupied": 4}
    (slot,) = (bank.memory_importance > 1).nonzero()[0]
    assert (bank.memory_importance[slot].exp().item(), bank.memory_positions[slot]) == (pytest.approx(4), 1)
    torch.testing.assert_close(bank.memory_keys[slot], F.normalize(a + 3 * F.normalize(keys[1], dim=0), dim=0))
    assert bank.memory_importance[~bank.occupied].tolist() == [-20] * 4


@pytest.mark.parametrize("seed", range(5))
def test_consolidation_finds_the_clusters_that_comparing_all_pairs_does(seed):
    torch.manual_seed(seed)
    centres, tokens, cluster = torch.randn(60, 64), torch.randint(4, (60,)), torch.randint(60, (400,))
    bank, scores = LongTermMemory(512, 64), torch.rand(400) + 0.1
    write(bank, tokens[cluster].tolist(), scores.tolist(), centres[cluster] + 0.02 * torch.randn(400, 64))
    assert bank.consolidate_memories()["occupied"] <= 1.05 * len(cluster.unique())
    assert bank.memory_importance.exp().sum().item() == pytest.approx(scores.sum().item())
    cosines, nearest = (bank.memory_keys[bank.occupied] @ F.normalize(centres).T).max(dim=1)
    assert cosines.min() > 0.99
    assert set(nearest.tolist()) == set(cluster.tolist())
    assert torch.equal(tokens[nearest], bank.memory_tokens[bank.occupied])


def test_a_chain_of_near_keys_does_not_fuse_its_distant_ends():
    angles = torch.arange(12) * 0.15
    bank = LongTermMemory(12, 2)
    write(bank, [1] * 12, [1.0] * 12, torch.stack([angles.cos(), angles.sin()], dim=1))
    before = bank.memory_keys.clone()
    assert bank.consolidate_memories()["merged"] > 0
    assert (before @ bank.memory_keys.T).amax(dim=1).min() >= 0.98


def rows(*numbers):
    return prepare_batch({"input_ids": torch.tensor(numbers)[:, None].expand(-1, 3)}, 4)


def test_the_reservoir_keeps_every_arrival_equally_often():
    kept = collections.Counter()
    for seed in range(300):
        reservoir = Reservoir(4, 4)
        reservoir.queue = [rows(*range(first, first + 5)) for first in range(0, 20, 5)]
        reservoir.commit(seed)
        kept.update(reservoir.input_ids[:, 0].tolist())
    assert len(kept) == 20
    assert all(abs(count - 60) < 25 for count in kept.values())


def test_replay_fills_its_share_and_brings_each_rows_place():
    reservoir, old = Reservoir(4, 4), rows(1, 2, 3)
    assert len(reservoir.join(rows(7, 8, 9), 0.2, 0, 0)["start"]) == 3
    reservoir.queue = [old]
    reservoir.commit(0)
    joined = [reservoir.join(rows(7, 8, 9), 0.2, first, 0) for first in range(0, 120, 3)]
    assert sum(len(batch["start"]) for batch in joined) == 150
    replayed = {
        (batch["input_ids"][-1, 0].item(), batch["document"][-1].item()) for batch in joined if len(batch["start"]) > 3
    }
    assert replayed == set(zip((1, 2, 3), old["document"].tolist(), strict=True))


@pytest.mark.parametrize(("in_order", "writes"), [(False, 2), (True, 12)])
def test_storing_follows_its_schedule_and_replayed_rows_write_nothing(in_order, writes):
    model = small_model(sizes={"long_term_memory_slots": 512}, memory_sample_ratio=0.5).train()
    batches = [{"input_ids": torch.randint(256, (2, 9)), "in_order": in_order} for _ in range(12)]
    plain_trainer(max_epochs=1).fit(model, DataLoader(batches, batch_size=None))
    assert model.network.banks[0].occupied.sum() == writes * 2 * 8
    assert model.reservoir.arrivals == 24
    assert (model.layers[0].short_term_memory.entries is not None) == in_order


@pytest.mark.parametrize(("kind", "left"), [("scratch", 3 * 8), ("gpt2", 6 * 8)])
def test_entries_expire_only_while_their_keys_drift(kind, left):
    model = small_model(kind, store_interval=1, max_memory_age=3).train()
    plain_trainer(max_steps=6).fit(model, DataLoader([{"input_ids": torch.randint(256, (9,))}]))
    assert model.network.banks[0].occupied.sum() == left


def test_the_memorys_parameters_have_their_own_rate_decay_and_clip():
    class Gradients(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            for parameter in module.parameters():
                parameter.grad.fill_(1)
            optimizer.register_step_pre_hook(lambda *_: norms.update({p: p.grad.norm() for p in module.parameters()}))

    model, norms = small_model(gradient_clip_val=None, warmup_steps=0).train(), {}
    trainer = plain_trainer(max_steps=1, callbacks=[Gradients()])
    trainer.fit(model, DataLoader([{"input_ids": torch.randint(256, (9,))}]))
    groups = {p: group for group in trainer.optimizers[0].param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        own = ".memory." in name or "output_mixture" in name
        expected = (2e-3, 0, 0.5) if own else (1e-3, 0.01 * (parameter.ndim > 1), parameter.numel() ** 0.5)
        found = groups[parameter]["lr"], groups[parameter]["weight_decay"], norms[parameter]
        assert found == pytest.approx(expected, rel=2e-4)  # The rate is already the next update's.


def test_it_learns_to_recall_what_only_the_long_term_memory_holds():
    assert litloom("fit", "--config", "memory_lm/tiny", "--trainer.default_root_dir", "run", *RECALL) == 0
    assert litloom("test", "--ckpt_path", "run/checkpoints/best.ckpt", "--model.shuffle_control", True) == 0
    scores = json.loads(Path("run/test_metrics.json").read_text())
    assert scores["test/accuracy"] > 0.9
    assert max(scores["test/accuracy_no_memory"], scores["test/accuracy_shuffled"]) < 0.15
    logged = history("run")
    assert [row["step"] for row in logged if "consolidation/merged" in row] == list(range(10, 81, 10))
    names = "st_memory_mean", "st_memory_std", "lt_keys_mean", "lt_importance_mean", "lt_active_count"
    assert all(logged[-1][f"layer_{layer}_{name}"] for layer in (0, 1) for name in names)


RECALL = "--trainer.max_steps", 80, "--data.recall_distance", 4, "--model.network.long_term_memory_slots", 1024


def test_it_logs_which_updates_stored_and_its_checkpoints_keep_every_loss():
    fit = "fit", "--config", "memory_lm/tiny", "--trainer.default_root_dir", "run", "--ckpt_path", "last"
    for steps in (2, 4):
        assert litloom(*fit, "--model.store_interval", 3, "--trainer.max_steps", steps) == 0
    assert [row["stored_long_term"] for row in history("run")] == [1, 0, 0, 1]
    assert checkpoint("run")["loss_history"].tolist() == pytest.approx([row["loss"] for row in history("run")])


def test_the_tiny_presets_bank_keeps_what_is_about_to_be_asked_for():
    assert litloom("fit", "--config", "memory_lm/tiny", "--trainer.default_root_dir", "run") == 0
    losses = [row["loss"] for row in history("run")]
    assert sum(losses[30:]) < sum(losses[4:14])
    assert history("run")[-1]["val/accuracy"] > 0.95
