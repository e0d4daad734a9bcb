"""What a forward pass reads, against plain loops; and that it reads nothing that it must not."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from litloom.datamodules import TextDataModule
from litloom.lit_models.memory_lm.common.batch import prepare_batch
from support.memory import at, fill, small_model
from support.running import assert_identical, plain_trainer

KINDS = pytest.mark.parametrize("kind", ["scratch", "gpt2", "llama"])


@KINDS
def test_the_contract(kind):
    model = small_model(kind)
    ids = fill(model)
    output = model(ids + 1, labels=ids + 1, use_long_term_memory=True, store_long_term=False)
    assert output["loss"].item() == pytest.approx(F.cross_entropy(output["logits"][:, :-1].mT, ids[:, 1:] + 1).item())
    for layer, found in zip(model.layers, output["long_term_outputs"], strict=True):
        bank = layer.long_term_memory
        torch.testing.assert_close(found["retrieval_weights"].sum(-1), torch.ones(2, 16))
        assert bank.occupied[found["retrieval_indices"]].all()
        assert bank.memory_keys.shape == bank.memory_values.shape == (64, 16)
        assert bank.memory_importance[30:].tolist() == [-20] * 34
        assert bank.memory_tokens[:30].tolist() == ids[:, 1:].flatten().tolist()
        torch.testing.assert_close(bank.memory_values[:30], F.normalize(model.network.embed(bank.memory_tokens[:30])))
        assert layer.short_term_memory.memory.is_floating_point()
    assert model(ids, use_long_term_memory=False)["long_term_outputs"] == [None, None]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_closed_gates_or_an_empty_memory_leave_a_pretrained_models_logits_bit_for_bit(kind):
    import transformers

    ids = torch.randint(256, (2, 16))
    for settings in ({"gates": 0, "mixture": 0}, {"gates": 0.3}):
        model = small_model(kind, **settings)
        if not settings["gates"]:
            fill(model)
        plain = transformers.AutoModelForCausalLM.from_pretrained(f"./{kind}")
        assert torch.equal(model.train()(ids)["logits"], plain(ids).logits)


@KINDS
def test_an_empty_memory_gives_finite_gradients_to_every_gate(kind):
    model, ids = small_model(kind), torch.randint(256, (2, 16))
    model(ids, ids)["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.network.memory_parameters())


@pytest.mark.parametrize(("kernel", "scale"), [("softmax", 20), ("power", 4)])
def test_reading_the_mixture_and_the_credit_equal_plain_loops(kernel, scale):
    model, seen = small_model("gpt2", kernel=kernel, scale=scale, adaptive=False), {}
    fill(model)
    fill(model, **at([1, 2], [0, 0]), in_order=True)
    layer, ids = model.layers[-1], torch.randint(8, (2, 16))
    bank, recent = copy.deepcopy(layer.long_term_memory), layer.short_term_memory.entries
    layer.register_forward_hook(lambda _, inputs, outputs: seen.update(inputs=inputs, added=outputs[0] - inputs[1]))
    model.network.backbone.register_forward_hook(lambda _, __, output: seen.update(p=output.logits.softmax(-1)))
    with torch.no_grad():
        output = model(ids, ids, store_long_term=True, in_order=True, **at([1, 2], [15, 15]))
    credit = torch.zeros(64)
    for row in range(2):
        held = [(slot, *(field[slot] for field in bank.entries[:3])) for slot in range(60)]
        held += [(None, *(field[row, n] for field in recent[:3])) for n in range(12)]
        for t in range(15):
            query = F.normalize(seen["inputs"][0][row, t], dim=0)
            nearest = sorted(held, key=lambda entry: -(entry[1] @ query).item())[:5]
            cosines = torch.stack([key @ query for _, key, _, _ in nearest]).double()
            weights = (scale * cosines).exp() if kernel == "softmax" else (1 - cosines + 1e-4) ** -scale
            weights, p = (weights / weights.sum()).float(), seen["p"][row, t]
            read = sum(weight * value for weight, (_, _, value, _) in zip(weights, nearest, strict=True))
            expected = layer.gate.detach() * seen["inputs"][1][row, t].norm() * read
            torch.testing.assert_close(seen["added"][row, t], expected, rtol=1e-2, atol=1e-3)
            votes, target = torch.zeros(256), ids[row, t + 1]
            for weight, (*_, token) in zip(weights, nearest, strict=True):
                votes[token] += weight
            torch.testing.assert_close(output["logits"][row, t].softmax(0), 0.7 * p + 0.3 * votes, rtol=0, atol=1e-3)
            for weight, (slot, *_, token) in zip(weights, nearest, strict=True):
                if slot is not None and token == target:
                    credit[slot] += weight / (p[target] + votes[target])
    layer.long_term_memory.queue.clear()
    layer.long_term_memory.commit()
    expected = 0.95 * bank.memory_importance[:60].exp() + credit[:60]
    assert credit[:30].sum() > 1
    old = slice(30)  # The later entries are in the short-term memory too, and either twin may be the fifth nearest.
    torch.testing.assert_close(layer.long_term_memory.memory_importance[old].exp(), expected[old], rtol=0, atol=1e-2)


@KINDS
def test_later_tokens_and_other_rows_leave_the_logits_equal(kind):
    model = small_model(kind).train()
    fill(model, **at([1, 2], [0, 0]), in_order=True)
    ids = torch.randint(8, (2, 16))
    changed = torch.randint(8, (2, 16))
    changed[0, :9] = ids[0, :9]
    place = {"store_long_term": True, "in_order": True, **at([1, 2], [15, 15])}
    ours, theirs = (copy.deepcopy(model)(tokens, tokens, **place)["logits"] for tokens in (ids, changed))
    assert torch.equal(ours[0, :9], theirs[0, :9])
    assert not torch.equal(ours[0, 9], theirs[0, 9])


@pytest.mark.parametrize("merged", [False, True])
def test_a_window_never_reads_its_own_document_from_its_start_on(merged):
    model, ids = small_model(sizes={"long_term_memory_slots": 128}), torch.randint(256, (1, 16))
    for start in (0, 15, 30):  # The same window three times, so that its entries merge.
        model(ids, store_long_term=True, **at([7], [start]))
    for bank in model.network.banks:
        bank.commit()
        assert not merged or bank.consolidate_memories()["merged"] == 30

    def positions(document, start):
        found = model(ids, **at([document], [start]))["long_term_outputs"][0]["retrieval_indices"]
        return model.layers[0].long_term_memory.memory_positions[found[found >= 0]].tolist()

    assert positions(7, 0) == []
    assert set(positions(7, 15)) == (set() if merged else set(range(15)))
    assert max(positions(8, 0)) == 44


def test_a_plain_loaders_rows_are_hidden_from_themselves_however_they_are_padded():
    model = small_model()
    ids = fill(model, rows=1)[:, :16]
    short = torch.randint(256, (1, 10))
    left = {"input_ids": F.pad(short, (4, 0), value=9), "attention_mask": F.pad(torch.ones_like(short), (4, 0))}
    rows, plain = prepare_batch(left, 16), prepare_batch({"input_ids": short}, 16)
    assert torch.equal(rows["document"], plain["document"])
    assert model(**rows)["loss"].item() == pytest.approx(model(**plain)["loss"].item())
    assert model(ids)["long_term_outputs"][0]["retrieval_weights"].sum() == 0
    model(**rows, store_long_term=True)
    model.network.banks[0].commit()
    assert model.network.banks[0].occupied.sum() == 15 + 9


def test_short_term_memory_keeps_a_rows_last_entries_until_its_document_changes():
    model = small_model()
    first = fill(model, **at([1, 2], [0, 0]), in_order=True)
    ids, real = torch.randint(8, (3, 16)), torch.arange(16).expand(3, 16) < 6
    model(ids, attention_mask=real, in_order=True, fresh_rows=2, **at([1, 3, 1], [15, 0, 15]))
    tokens = model.layers[0].short_term_memory.entries.tokens.tolist()
    assert tokens == [[*first[0, -7:].tolist(), *ids[0, 1:6].tolist()], [-1] * 7 + ids[1, 1:6].tolist()]
    assert not any("short" in key for key in model.state_dict())


@pytest.mark.parametrize("shuffle", [False, True])
def test_random_tokens_stay_at_chance_over_many_epochs(shuffle, tmp_path):
    """The bank holds the whole text and every answer, and only the memory's own numbers learn."""
    (tmp_path / "random.jsonl").write_text(f'{{"input_ids": {torch.randint(256, (241,)).tolist()}}}')
    settings = {"store_interval": 1, "memory_consolidation_interval": 5, "lr": 0.03, "warmup_steps": 0, "scale": 1000}
    model = small_model("gpt2", gates=0, sizes={"long_term_memory_slots": 2048}, **settings).train()
    model.network.backbone.transformer.ln_f.weight.data.mul_(0.05)
    data, trainer = (
        TextDataModule(tmp_path / "random.jsonl", shuffle=shuffle, val_fraction=0),
        plain_trainer(max_epochs=6),
    )
    trainer.fit(model, data)
    assert model.network.banks[0].occupied.sum() == 6 * 240
    assert trainer.callback_metrics["loss"] > math.log(256) - 0.1


@pytest.mark.parametrize("length", [9, 40])
def test_validating_and_testing_change_nothing_that_training_does(length):
    Path("a.jsonl").write_text(
        "".join(json.dumps({"input_ids": ids}) + "\n" for ids in torch.randint(8, (20, length)).tolist())
    )

    def train(evaluate):
        torch.manual_seed(0)
        model, data = (
            small_model(store_interval=1, importance_interval=1).train(),
            TextDataModule("a.jsonl", val_fraction=0.2),
        )
        trainer = plain_trainer(max_steps=4, val_check_interval=1, limit_val_batches=float(evaluate))
        for run in (trainer.validate, trainer.test) * evaluate:
            run(model, data, verbose=False)
        trainer.fit(model, data)
        return model.state_dict()

    assert_identical(train(True), train(False))


def test_a_plain_loaders_windows_in_order_are_read_into_the_memory():
    model, ids = small_model(gates=0, scale=200), torch.randperm(256)[:15].repeat(4)
    windows = [{"input_ids": ids[None, s : s + 16], "in_order": True, **at([1], [s])} for s in (0, 15, 30)]
    scores = [plain_trainer().test(model, DataLoader(windows * n, None), verbose=False)[0] for n in (1, 2)]
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0]["test/perplexity"] < 0.1 * scores[0]["test/perplexity_no_memory"]
    assert "test/perplexity_overlap" not in scores[0]


@pytest.mark.parametrize("stored", [0, 1])
def test_a_loss_on_the_logits_has_the_gradients_of_the_models_own(stored):
    model, ids = small_model(), torch.randint(8, (2, 16))
    for _ in range(stored):
        fill(model)
    output = model(ids, ids)
    losses = output["loss"], F.cross_entropy(output["logits"][:, :-1].mT, ids[:, 1:])
    ours, theirs = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in losses)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_layers_that_are_recomputed_queue_once_and_give_the_same_gradients():
    def gradients(recompute):
        torch.manual_seed(0)
        model = small_model("llama", sizes={"frozen": False}).train()
        ids = fill(model, **at([1, 2], [0, 0]), in_order=True)
        if recompute:
            model.network.backbone.gradient_checkpointing_enable()
        model(ids, ids, store_long_term=True, in_order=True, **at([1, 2], [15, 15]))["loss"].backward()
        assert [len(bank.queue) for bank in model.network.banks] == [1, 1]
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))
