"""`generate`, the memory files, and scoring documents."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from litloom.datamodules import TextDataModule
from litloom.lit_models import MemoryLM
from support.memory import at, save_backbone, small_model
from support.running import assert_identical, in_processes, litloom, plain_trainer, weights

FACT = "The password is swordfish."


def fit(folder, backbone, *flags):
    Path("book.txt").write_text("It was a dark and stormy night. " * 12)
    network = "--model.network.model_name", backbone, "--model.network.window", 32, "--model.mixture", 0.9
    short = "--trainer.max_steps", 3, "--data.val_fraction", 0.3, "--data.path", "book.txt"
    return "fit", "--config", "memory_lm/distilgpt2", *network, *short, "--trainer.default_root_dir", folder, *flags


@pytest.fixture
def ckpt():
    """Its backbone's folder has gone, so the checkpoint must hold everything."""
    assert litloom(*fit("run", save_backbone("./backbone"))) == 0
    shutil.rmtree("backbone")
    Path("fact.txt").write_text(FACT)
    return "run/checkpoints/last.ckpt"


def test_a_document_is_remembered_saved_and_added_to(ckpt, capsys, refused):
    def answer(*flags, prompt=FACT[:15], model=ckpt):
        capsys.readouterr()
        assert litloom("generate", "--ckpt", model, "--prompt", prompt, "--max-new-tokens", 10, *flags) == 0
        return capsys.readouterr().out

    assert answer() != " swordfish\n"
    assert answer("--remember", "fact.txt", "--save-memory", "m.safetensors") == " swordfish\n"
    Path("more.jsonl").write_text('{"text": "Our cat is Marmaduke II."}\n')
    answer("--memory", "m.safetensors", "--remember", "more.jsonl", "--save-memory", "m.safetensors", "--slots", 5000)
    assert litloom("export", "--ckpt", ckpt, "--out", "export") == 0
    assert answer("--memory", "m.safetensors", model="export") == " swordfish\n"
    assert answer("--memory", "m.safetensors", prompt="Our cat is") == " Marmaduke\n"
    assert answer("--memory", ckpt, prompt="It was a dark and") == " stormy ni\n"
    assert litloom("test", "--ckpt_path", ckpt) == 0

    command = "generate", "--ckpt", ckpt, "--prompt", "a"
    assert "exists" in refused(*command, "--save-memory", "m.safetensors")
    assert "not a memory" in refused(*command, "--memory", "export/model.safetensors")
    assert "not a device" in refused(*command, "--device", "gpu")
    assert "--remember" in refused(*command, "--memory", "fact.txt")
    assert "does not fit 3" in refused(*command, "--memory", "m.safetensors", "--slots", 3)
    assert Path("m.safetensors").stat().st_size < 50_000
    assert "prompt has 0" in refused(*command, "--prompt", "")
    assert litloom("fit", "--ckpt_path", ckpt, "--trainer.max_steps", 6) == 0
    assert "other weights" in refused(*command, "--memory", "m.safetensors")


def test_remembering_stores_each_token_once_with_text_before_it():
    model, tokens, starts = small_model(), list(range(50)), []
    model.network.register_forward_pre_hook(lambda _, args: starts.append(args[0][0, 0].item()))
    model.remember(tokens)
    bank = model.memory[0]
    assert (bank.memory_tokens[bank.occupied].tolist(), starts) == (tokens[1:], [0, 11, 22, 33, 44])


def test_other_data_replaces_the_runs_and_a_part_of_it_is_not_scored_in_silence(capsys):
    for name in ("a", "b", "new"):
        Path(f"{name}.txt").write_text(f"text {name} " * 30)
    fit = "fit", "--config", "memory_lm/tiny", "--trainer.max_steps", 1, "--trainer.default_root_dir", "run"
    assert litloom(*fit, "--data.path", "a.txt", "--data.test_path", "b.txt") == 0
    Path("b.txt").unlink()
    assert litloom("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--data.path", "new.txt") == 0
    assert "give it as --data.test_path" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["scratch", "gpt2", "llama"])
def test_cached_generation_equals_whole_passes_and_leaves_the_memory_alone(kind):
    model = small_model(kind)
    model.remember(torch.randint(8, (40,)).tolist())
    before, tokens, fed = torch.nn.ModuleList(model.memory).state_dict(), [1, 2, 3], []
    before = {key: tensor.clone() for key, tensor in before.items()}
    hook = model.network.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    with torch.no_grad(), model.network.using(model.memory):
        for logits in model.reader.next_logits(tokens):
            start = max(0, -(-(len(tokens) - 16) // 8) * 8)
            place = {"in_order": True, "hide": False, "cache": {}, **at([2], [start])}
            whole = model.network.forward(torch.tensor([tokens[start:]]), **place)["logits"][0, -1]
            torch.testing.assert_close(logits, whole, rtol=1e-3, atol=1e-3)
            tokens.append(len(tokens) % 8)
            if len(tokens) > 26:
                break
    hook.remove()
    assert fed == [3, *[1] * 13, 9, 9, *[1] * 7, 9, 9, 1]
    texts = [model.generate("x" * 50, 30, temperature=1, seed=seed) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]
    assert_identical(torch.nn.ModuleList(model.memory).state_dict(), before)


def test_the_three_perplexities_are_of_the_same_tokens(tmp_path):
    documents = [torch.randint(6, (length,)).tolist() for length in (50, 9, 4, 31, 17)]
    Path("test.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    model = small_model("gpt2", consolidate_when_full=False)
    (scores,) = plain_trainer().test(model, TextDataModule(test_path="test.jsonl"), verbose=False)

    def loss(ids, first, target):
        logits = model.network.backbone(torch.tensor([ids[first:target]])).logits[0, -1]
        return F.cross_entropy(logits, torch.tensor(ids[target])).item()

    totals = dict.fromkeys(("", "_no_memory", "_overlap"), 0)
    for ids in documents:
        with torch.no_grad(), model.network.using(model.network.empty_banks()):
            for start in range(0, len(ids) - 1, 15):
                window = torch.tensor([ids[start : start + 16]])
                totals[""] += model.reader.read_window(window, **at([0], [start]))["token_loss"].sum().item()
                model.network._current = None
                for target in range(start + 1, min(start + 16, len(ids))):
                    totals["_no_memory"] += loss(ids, start, target)
                    totals["_overlap"] += loss(ids, max(0, start - 7) if target <= start + 8 else start, target)
    for suffix, total in totals.items():
        assert scores[f"test/perplexity{suffix}"] == pytest.approx(math.exp(total / 106), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False])
def test_a_pretrained_model_shards_and_scores_uneven_documents_as_one_process_does(frozen):
    backbone = save_backbone("./backbone", "llama")
    Path("val.jsonl").write_text("".join(json.dumps({"text": "storm " * n}) + "\n" for n in (20, 1, 2, 7)))
    flags = "--model.network.frozen", frozen, "--data.val_path", "val.jsonl", "--model.lr", 1e-3
    two = "--config", "fsdp", "--trainer.devices", 2
    assert litloom(*fit("one", backbone, *flags)) == 0
    assert in_processes(2, *fit("two", backbone, *flags, *two, "--data.batch_size", 1)) == [0, 0]
    ours, theirs = (
        dict(MemoryLM.from_pretrained(f"{run}/checkpoints/last.ckpt").named_parameters()) for run in ("two", "one")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)
    assert weights("two")["network.layers.0.gate"] != 0
    for command, file in (("test", "test_metrics.json"), ("predict", "predictions.jsonl")):
        scoring = command, "--ckpt_path", "one/checkpoints/last.ckpt", "--trainer.default_root_dir"
        assert litloom(*scoring, "a") == 0
        assert in_processes(2, *scoring, "b", *two) == [0, 0]
        a, b = (Path(run, file).read_text() for run in "ab")
        for x, y in [(a, b)] if command == "test" else zip(a.splitlines(), b.splitlines(), strict=True):
            assert json.loads(x) == pytest.approx(json.loads(y), rel=1e-4)
