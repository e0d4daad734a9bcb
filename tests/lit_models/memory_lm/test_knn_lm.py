"""`KNNLM` against plain references, and its runs."""

import json
import math
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from litloom.datamodules import TextDataModule
from litloom.lit_models import KNNLM, FrozenLM, MemoryLM, PretrainedWithMemory, UserError
from litloom.lit_models.memory_lm.common import sliding_window
from litloom.lit_models.memory_lm.knn import datastore
from litloom.lit_models.memory_lm.knn.datastore import Datastore
from litloom.lit_models.memory_lm.knn.interpolation import LONGEST_MATCH, averaged_gain, match_lengths
from litloom.lit_models.memory_lm.knn.reading import DocumentReader, next_distributions
from support.faults import using
from support.memory import save_backbone
from support.pretend import DEVICE, FLAGS, pretending
from support.running import assert_identical, history, in_processes, litloom, plain_trainer, weights

CPU = torch.device("cpu")


def words(count, seed=0):
    rng = random.Random(seed)
    return " ".join(rng.choices(["stormy", "night", "dark", "quill", "harbour"], k=count))


def small(kind="gpt2", **settings):
    return KNNLM(FrozenLM(save_backbone("./hub", kind)), **{"top_k": 8} | settings).eval()


def scores(model, text, **data):
    Path("text.txt").write_text(text)
    return plain_trainer().test(model, TextDataModule(test_path="text.txt", **data), verbose=False)[0]


@torch.no_grad()
def strided_loss(ids):
    """Whole windows of 64 that begin every 48 tokens, each scoring what no earlier one did."""
    model, losses = transformers.AutoModelForCausalLM.from_pretrained("hub"), []
    for start in range(0, len(ids), 48):
        window = torch.tensor(ids[start : start + 64])
        own = F.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")
        losses += own[len(losses) - start :].tolist()
    assert len(losses) == len(ids) - 1
    return sum(losses) / len(losses)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_baseline_of_both_models_is_transformers_own_with_overlapping_windows(kind, monkeypatch):
    monkeypatch.setattr(sliding_window, "PIECE", 20)
    model, text = small(kind), words(40)
    expected = math.exp(strided_loss(model.tokenizer.encode(text)))
    whole, cut = scores(model, text), scores(model, text, window=37)
    assert whole == pytest.approx(cut, rel=1e-3)
    assert whole["test/perplexity_full_context"] == pytest.approx(expected, rel=1e-4)
    assert whole["test/perplexity"] < 0.5 * expected
    short_window = MemoryLM(PretrainedWithMemory("./hub", window=16))
    assert scores(short_window, text)["test/perplexity_full_context"] == pytest.approx(expected, rel=1e-4)


def test_a_mixture_of_zero_scores_as_without_memory():
    found = scores(small(mixture=0.0), words(40))
    assert found["test/perplexity"] == pytest.approx(found["test/perplexity_full_context"], rel=1e-6)


@pytest.mark.parametrize("length", [2, 3, 20, 90])
def test_a_memory_that_misleads_costs_next_to_nothing(length):
    model, text = small(), "".join(chr(33 + place) for place in range(length))
    model.interpolation.mixture_weights.data[-1] = 20
    found = scores(model, text, window=40)
    cost = (length - 1) * math.log(found["test/perplexity"] / found["test/perplexity_full_context"])
    assert cost == pytest.approx(0.01 * (length > 2), abs=1e-3)


def test_averaging_equals_weighing_both_predictions_by_their_likelihoods_so_far():
    chances, weights, loss = torch.rand(20, 2), torch.tensor([0.01, 0.99]), 0
    for both in chances:
        loss, weights = loss - (weights @ both).log(), weights * both / (weights @ both)
    ours, plain = -chances.log().sum(dim=0)
    torch.testing.assert_close(plain - averaged_gain(plain - ours), loss)


def test_no_token_reads_its_own_entry_or_a_later_one():
    model, ids = small(), torch.randint(4, (150,))

    def losses(ids):
        pieces, done = DocumentReader(model.network, model.empty_datastore(), ids[0]).read(ids[1:], 8), 1
        for log_probs, neighbors in pieces:
            places, done = torch.arange(done, done + len(log_probs)), done + len(log_probs)
            assert (neighbors.entries < places[:, None])[neighbors.found].all()
            yield model.interpolation.losses(log_probs, neighbors, neighbors.tokens == ids[places, None], None)

    before, after = (torch.cat(list(losses(text))) for text in (ids, torch.cat([ids[:100], ids[100:] + 4])))
    torch.testing.assert_close(before[:99], after[:99])
    assert len(before) == 149


@torch.no_grad()
def test_generating_mixes_the_same_distribution_that_is_scored():
    model, ids = small(), torch.tensor([*range(10, 39), 2])
    model.remember(torch.randint(4, (100,)).tolist())
    log_probs, neighbors = next(next_distributions(model.network, model.memory, ids[:-1].tolist(), 8, CPU))
    mixed = model.interpolation.mix(log_probs, neighbors, None)[0][0]
    assert mixed.exp().sum().item() == pytest.approx(1, abs=1e-5)
    (read,) = DocumentReader(model.network, model.memory, ids[0]).read(ids[1:], 8)
    losses = model.interpolation.losses(*read, read.neighbors.tokens == ids[1:, None], None)
    assert losses[-1].item() == pytest.approx(-mixed[ids[-1]].item(), rel=1e-3)
    plain = model.interpolation.mix(log_probs, neighbors, 0.25)[0][0].exp()
    votes = F.one_hot(neighbors.tokens[0], 256).T.float() @ model.interpolation(neighbors, None)[0][0]
    torch.testing.assert_close(plain, 0.75 * log_probs[0].exp() + 0.25 * votes)


def filled(keys, lengths):
    store, tokens = Datastore(10_000), torch.randint(2, (len(keys),))
    for own, ids in zip(keys.split(lengths), tokens.split(lengths), strict=True):
        store.begin_document(ids[0], keys.shape[1])
        store.append(own[1:], ids[1:], torch.zeros(len(ids) - 1))
    return store


@pytest.mark.parametrize("seed", range(5))
def test_search_and_match_lengths_equal_plain_loops(seed, monkeypatch):
    monkeypatch.setattr(datastore, "BLOCK", 64)
    torch.manual_seed(seed)
    store, queries = filled(F.normalize(torch.randn(200, 8), dim=1), [3, 90, 107]), F.normalize(torch.randn(30, 8))
    cosines, entries = store.search(queries, 5, 110, causal=True)
    text = store.tokens[93:200].long()
    lengths = match_lengths(store, entries, text, 17)
    for row, query in enumerate(queries):
        allowed = [entry for entry in range(110 + row) if entry not in (0, 3, 93)]
        torch.testing.assert_close(cosines[row], (store.keys[allowed].float() @ query).topk(5).values)
        for entry, length in zip(entries[row].tolist(), lengths[row].tolist(), strict=True):
            theirs, ours = store.tokens[store.document_of(entry)[0].start : entry], text[: 17 + row]
            same = [a == b for a, b in zip(theirs.flip(0).tolist(), ours.flip(0).tolist(), strict=False)]
            assert length == min([*same, False].index(False), LONGEST_MATCH)


def test_where_there_is_no_index_the_search_is_exact(monkeypatch):
    monkeypatch.setattr(datastore, "EXACT_ENTRIES", 50)
    monkeypatch.setattr(datastore, "HAS_INDEX", False)
    monkeypatch.setitem(sys.modules, "faiss", None)
    keys = F.normalize(torch.randn(200, 8))
    assert filled(keys, [200]).search(keys[1:], 1, 200)[1].flatten().tolist() == list(range(1, 200))


@pytest.mark.skipif(not datastore.HAS_INDEX, reason="faiss is not used on macOS")
def test_the_index_finds_most_of_the_nearest_and_none_that_is_hidden(monkeypatch):
    monkeypatch.setattr(datastore, "EXACT_ENTRIES", 500)
    keys = F.normalize(torch.randn(40, 32).repeat(100, 1) + 0.5 * torch.randn(4000, 32))
    store = filled(keys, [4000])
    for visible in (1000, 1500, 3900):
        store.exact, queries = False, keys[visible : visible + 50]
        cosines, found = store.search(queries, 64, visible, causal=True)
        assert visible - 2048 < len(store.index) <= visible
        assert (found < visible + torch.arange(50)[:, None]).all()
        torch.testing.assert_close(cosines, (store.keys[found].float() @ queries[..., None])[..., 0])
        store.exact = True
        nearest = store.search(queries, 8, visible, causal=True)[1]
        assert (nearest[..., None] == found[:, None]).any(dim=-1).float().mean() > 0.9


def test_the_memory_is_kept_whole_through_a_long_prompt_and_past_its_limit():
    model = small(max_tokens=400, top_k=256)
    model.remember("The key is in the teapot.")
    before = model.generate("The key is", 5)
    assert model.generate(f"The cat is Tom. {words(20)} The cat is", 4) == " Tom"
    with pytest.raises(UserError, match="limit is 400"):
        model.remember("ab", "x" * 380)
    assert (len(model.memory), model.generate("The key is", 5)) == (25, before)


def test_generate_needs_no_training_and_names_the_file_and_the_line(capsys, refused):
    def answer(prompt, *flags):
        capsys.readouterr()
        assert litloom(*command, "--prompt", prompt, "--max-new-tokens", 10, "--sources", *flags) == 0
        return capsys.readouterr().out.splitlines()

    command = "generate", "--ckpt", save_backbone("./hub")
    Path("a.txt").write_bytes(f"\ufeff{words(30)}\r\n\r\nThe \x1bpassword is swordfish.\r\nEnd".encode())
    Path("b.jsonl").write_text('{"text": "ab"}\n\n{"text": "Our own cat is Marmaduke II."}\n')
    text, _, source, *_ = answer("The \x1bpassword is", "--remember", "a.txt", "--save-memory", "m.safetensors")
    assert (text, source[:15], source[-25:]) == (" swordfish", "a.txt, line 3 (", "\\x1bpassword is swordfish")
    more = "--memory", "m.safetensors", "--remember", "b.jsonl", "--save-memory", "m.safetensors"
    assert answer("Our own cat is", *more)[2].startswith("b.jsonl, line 3 (")
    assert answer("The \x1bpassword is", "--memory", "m.safetensors")[2].startswith("a.txt, line 3 (")
    assert answer("The")[-1] == "This draws on no remembered passage. Quote eight or more of the text's words."

    assert litloom(*command, *more) == 0
    assert "2 documents, such as b.jsonl, line 1, are in the memory already" in capsys.readouterr().err
    untrained = "--config", "memory_lm/book", "--model.network.model_name", "./hub", "--data.test_path", "a.txt"
    assert litloom("test", *untrained) == 0

    command += "--prompt", "a"
    assert "owner/model" in refused(*command, "--ckpt", "distilgpt2")
    assert "limit is 100" in refused(*command, "--remember", "a.txt", "--slots", 100)
    assert "not a memory" in refused(*command, "--memory", "hub/model.safetensors")
    assert "other weights" in refused(
        *command, "--ckpt", save_backbone("./other", "llama"), "--memory", "m.safetensors"
    )
    released = "--ckpt", Path(__file__).parents[2] / "released/v1/memory_lm.ckpt"
    assert "memory_lm/book" in refused(*command, *released, "--sources")
    assert "memory of a KNNLM" in refused(*command, *released, "--memory", "m.safetensors")


def fit(folder, *flags):
    if not Path("book.txt").exists():
        Path("book.txt").write_text(words(200))
        save_backbone("./hub")
    small = "--model.network.model_name", "./hub", "--model.top_k", 8, "--data.window", 200, "--data.val_fraction", 0.2
    run = "--trainer.default_root_dir", folder, "--trainer.max_steps", 6, "--trainer.accelerator", "cpu"
    return "fit", "--config", "memory_lm/book", "--data.path", "book.txt", *small, *run, *flags


def test_it_learns_resumes_exactly_and_is_exported(refused):
    assert litloom(*fit("whole", "--model.lr", 0.1)) == 0
    broken = fit("broken", "--model.lr", 0.1, "--ckpt_path", "last")
    assert [litloom(*broken, *using("Terminate", batch=3)), litloom(*broken)] == [143, 0]
    assert_identical(weights("whole"), weights("broken"))
    untrained = scores(KNNLM(FrozenLM("./hub"), top_k=8), words(50, seed=1))["test/perplexity"]
    assert "no built-in data" in refused(*fit("other", "--data.path", "null"))

    shutil.rmtree("hub")
    trained = "--ckpt_path", "whole/checkpoints/last.ckpt", "--data.test_path", "text.txt"
    assert litloom("test", *trained) == litloom("predict", *trained) == 0
    assert json.loads(Path("whole/test_metrics.json").read_text())["test/perplexity"] < 0.9 * untrained
    assert "limit is 250" in refused("test", *trained, "--model.max_tokens", 250)
    assert litloom("export", *trained[:2], "--out", "export") == 0
    assert_identical(dict(KNNLM.from_pretrained("export").state_dict()), weights("whole"))
    assert litloom("generate", "--ckpt", "export", "--prompt", "dark", "--max-new-tokens", 1, "--sources") == 0
    other = "--model.network", "FrozenLM", "--model.network.model_name", save_backbone("./hub")
    other += "--trainer.max_steps", 1, "--trainer.default_root_dir", "refused"
    assert "start from --config memory_lm/book" in refused("fit", "--model", "KNNLM", *other)
    assert "See --config memory_lm/book" in refused("fit", "--model", "KNNLM", "--data", "VideoDataModule", *other)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_as_one_with_twice_the_batch(strategy):
    assert litloom(*fit("one", "--data.batch_size", 2)) == 0
    assert in_processes(2, *fit("two", "--config", strategy, "--trainer.devices", 2)) == [0, 0]
    torch.testing.assert_close(weights("one"), weights("two"), rtol=0, atol=1e-4)
    assert history("two")[-1]["val/perplexity"] == pytest.approx(history("one")[-1]["val/perplexity"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("apple", [False, True])
def test_it_keeps_to_the_device(apple):
    command = fit("run", *FLAGS, "--trainer.max_steps", 1)
    reading = "--remember", "book.txt", "--save-memory", "m.safetensors", "--sources", "--max-new-tokens", 2
    with pretending(apple):
        assert litloom(*command) == 0
        assert litloom("generate", "--ckpt", "./hub", "--prompt", "dark", *reading, "--device", DEVICE) == 0
    assert history("run")[-1]["val/perplexity"] < history("run")[-1]["val/perplexity_full_context"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_it_trains_on_cuda(precision):
    assert litloom(*fit("run", "--trainer.accelerator", "cuda", "--trainer.precision", precision)) == 0
    assert history("run")[-1]["val/perplexity"] < history("run")[-1]["val/perplexity_full_context"]
