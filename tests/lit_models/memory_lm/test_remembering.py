"""What both language models keep of the documents that they are given, and how they continue and cite them."""

import json
import math
import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from litloom.lit_models import KNNLM, FrozenLM, MemoryLM, PretrainedWithMemory, UserError
from litloom.lit_models.memory_lm.common import healing, tokens
from litloom.lit_models.memory_lm.common.generation import Sampling
from litloom.lit_models.memory_lm.knn import datastore
from litloom.lit_models.memory_lm.knn.citations import find_sources
from litloom.lit_models.memory_lm.memory import reader
from support.memory import small_model
from support.running import litloom

RELEASED = Path(__file__).parents[2] / "released/v1_0.2"
FERRY = (
    "The night ferry to the outer islands is steered by Orlan Veskit from dusk until dawn.\nTickets cost 4 crowns.\n"
)
END = "<|endoftext|>"


def save_model(folder, style):
    """A random model, with a tokenizer in GPT-2's or SentencePiece's style that has learnt `FERRY`'s words."""
    made = Tokenizer(models.BPE(unk_token=END if style == "pieces" else None))
    if style == "bytes":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        made.normalizer = normalizers.NFKC()
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        made.decoder = decoders.Metaspace()
        alphabet = [chr(number) for number in range(33, 127)]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator([FERRY], trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token=END).save_pretrained(folder)
    sizes = {"vocab_size": made.get_vocab_size(), "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 128}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return {style: save_model(tmp_path_factory.mktemp(style), style) for style in ("bytes", "pieces")}


def trusting(kind, folder):
    if kind is KNNLM:
        return KNNLM(FrozenLM(folder), mixture=0.9).eval()
    network = PretrainedWithMemory(folder, window=64, long_term_memory_slots=16)
    return MemoryLM(network, mixture=0.9, adaptive=False, kernel="power", scale=4).eval()


each_model = pytest.mark.parametrize("kind", [KNNLM, MemoryLM])
each_style = pytest.mark.parametrize("style", ["bytes", "pieces"])


@each_model
@each_style
def test_a_quotation_goes_on_wherever_it_is_cut(kind, style, hub):
    model = trusting(kind, hub[style])
    model.remember(FERRY)
    for cut in range(FERRY.index(" by"), FERRY.index("from")):
        text = model.generate(FERRY[:cut], 2)
        assert text
        assert FERRY[cut:].startswith(text), FERRY[:cut]


def test_healing_samples_each_spelling_by_its_whole_probability(monkeypatch):
    monkeypatch.setattr(healing, "NEGLIGIBLE", -math.inf)
    table = torch.randn(6, 6).log_softmax(dim=1)
    choices = {(0,): [4, 5], (0, 3): [1], (0, 1): [3, 4]}
    sequences = [(0, 1, 2), (0, 4), (0, 5), (0, 3, 1), (0, 1, 3), (0, 1, 4)]
    expected = [sum(table[a, b] for a, b in pairwise(sequence)) for sequence in sequences]
    found = {}
    for place in range(6):
        sampling = Sampling(1, 0, None, 0)
        seen = []
        sampling.choose = lambda scores: seen.append(scores[place]) or place  # noqa: B023
        head, first = healing.heal([0, 1, 2], choices, lambda head: table[head[-1]], [], sampling)
        found[tuple(head) if first is None else (*head, first)] = seen[0]
    torch.testing.assert_close(found, dict(zip(sequences, expected, strict=True)))


@each_model
def test_a_special_token_that_a_document_spells_is_text_also_in_a_prompt_that_quotes_it(kind, hub):
    model = trusting(kind, hub["bytes"])
    fed = []
    model.network.backbone.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0][0].tolist()))
    model.generate(END, 1)
    assert fed == [[0]]
    model.remember(f"The night ferry ends by {END} from dusk until dawn.")
    model.save_memory("m.safetensors")
    model.forget()
    model.load_memory("m.safetensors")
    assert model.generate("The night ferry ends by", 20).startswith(f" {END} from")
    assert model.generate(f"The night ferry ends by {END} from", 2) == " dusk until"


@each_style
@pytest.mark.parametrize("as_ids", [False, True])
def test_any_citation_is_the_documents_own_text_at_its_own_line(style, as_ids, hub, monkeypatch):
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 40)
    words = ["ferry ", "鍵は青い", "ключ ", "می\u200cشود", "\n", " ", "ﬁn", "🔑", END, "\u3000"]
    text = "A " + "".join(random.Random(0).choices(words, k=60))
    model = trusting(KNNLM, hub[style])
    ids = model.tokenizer.encode(text, True)
    model.remember("ab", ids if as_ids else text)
    if as_ids:
        text = model.tokenizer.decode(ids, skip_special_tokens=False)
    start = model.memory.documents[1].start
    lines = []
    for entry in range(start + 1, start + len(ids) - 1):
        (source,) = find_sources(model.memory, model.tokenizer, [{entry: 1.0}, {entry + 1: 1.0}])
        assert source.text in text
        assert source.text.split("\n")[-1] in "\n".join(text.split("\n")[max(0, source.line - 2) : source.line + 1])
        lines.append(source.line)
    assert (lines[0], lines[-1]) == (1, text.rstrip().count("\n") + 1)
    assert text.rstrip().endswith(source.text)


def held_tokens(model):
    return [sorted(bank.memory_tokens[bank.occupied].tolist()) for bank in model.memory]


def test_the_banks_grow_and_lose_nothing_to_a_document_or_to_a_long_prompt():
    model = small_model()
    texts = ["a" * 100, "b" * 30, "c" * 200]
    for text in texts:
        model.remember(text)
    expected = [sorted(b"".join(text[1:].encode() for text in texts))] * len(model.memory)
    assert held_tokens(model) == expected
    with torch.no_grad(), model.network.using(model.memory):
        next(model.reader.next_logits([0] * 100))
        assert [token for token in model.network.banks[-1].memory_tokens.sort()[0].tolist() if token > 0] == expected[0]


def test_what_does_not_fit_is_refused_and_what_just_fits_is_kept_whole(monkeypatch):
    model = small_model(reading_slots=64)
    model.remember("a" * 41)
    with pytest.raises(UserError, match="at least 65 tokens, and its limit is 64"):
        model.remember("bb", "c" * 25)
    model.remember("c" * 25)
    assert held_tokens(model)[0] == [97] * 40 + [99] * 24
    monkeypatch.setattr(reader, "MAX_BYTES", 100 * len(model.memory) * 16 * 8)
    with pytest.raises(UserError, match="limit is 100"):
        small_model().remember("a" * 102)


@each_model
def test_a_document_is_read_once_even_after_an_interruption(kind, hub):
    def interrupt(_):
        raise KeyboardInterrupt

    model = trusting(kind, hub["bytes"])
    with pytest.raises(KeyboardInterrupt):
        model.remember(FERRY, progress=interrupt)
    counts = []
    with pytest.warns(UserWarning, match="in the memory already"):
        model.remember(FERRY, FERRY, progress=counts.append)
    model.save_memory("m.safetensors")
    model.load_memory("m.safetensors")
    with pytest.warns(UserWarning, match="in the memory already"):
        model.remember(FERRY, progress=counts.append)
    entries = len(model.memory) - 1 if kind is KNNLM else len(held_tokens(model)[0])
    assert sum(counts) == entries == len(model.tokenizer.encode(FERRY)) - 1


def test_finding_a_document_hashes_each_stored_one_once(hub, monkeypatch):
    hashed = []
    digest = datastore.token_digest
    monkeypatch.setattr(datastore, "token_digest", lambda ids: hashed.append(ids.tolist()) or digest(ids))
    model = trusting(KNNLM, hub["bytes"])
    documents = [[number, 1] for number in range(20)]
    for document in documents:
        model.remember(document)
    assert hashed == documents[:-1]


def names(path):
    return [document[1] for document in json.loads(load_file(path)["documents"].numpy().tobytes())]


def test_one_file_under_any_spelling_is_read_once_and_never_overwritten(hub, refused, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = "generate", "--ckpt", hub["bytes"]
    Path("notes").mkdir()
    Path("notes/a.txt").write_text(FERRY)
    Path("link.safetensors").symlink_to("m.safetensors")
    assert litloom(*command, "--save-memory=~/m.safetensors") == 0
    spellings = tmp_path / "notes", "notes/a.txt", "~/notes/a.txt"
    more = "--memory", "m.safetensors", "--save-memory", "link.safetensors"
    assert litloom(*command, *more, "--remember", *spellings) == 0
    assert Path("link.safetensors").is_symlink()
    assert names("m.safetensors") == ["notes/a.txt"]
    for spelling in ("~/m.safetensors", "link.safetensors", "absent/../m.safetensors"):
        assert "exists" in refused(*command, f"--save-memory={spelling}")
    assert "is a folder" in refused(*command, "--save-memory", "notes")

    model = trusting(KNNLM, hub["bytes"])
    model.load_memory("~/m.safetensors")
    model.remember("abc", names=[str(tmp_path / "b.txt")])
    model.save_memory("~/link.safetensors")
    assert names("m.safetensors") == ["notes/a.txt", "b.txt"]
    assert tmp_path.name.encode() not in Path("m.safetensors").read_bytes()


@each_model
def test_an_edited_file_gives_the_memory_that_reading_it_afresh_would(kind, hub):
    def read(memory, *files):
        earlier = ("--memory", memory) if Path(memory).exists() else ()
        assert litloom("generate", "--ckpt", name, *earlier, "--save-memory", memory, "--remember", *files) == 0

    def write(*texts):
        Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    name = hub["bytes"] if kind is KNNLM else RELEASED / "memory_lm.ckpt"
    Path("b.txt").write_text("Buy milk.")
    write("The key is in the teapot.", "The map is under the stairs.")
    read("old.safetensors", "a.jsonl", "b.txt")
    write("The map is under the stairs.", "The key is in the boot.")
    read("old.safetensors", "./a.jsonl")
    if kind is KNNLM:
        assert names("old.safetensors") == ["a.jsonl, line 1", "b.txt", "a.jsonl, line 2"]
        fresh = trusting(kind, name)
        edited = trusting(kind, name)
    else:
        fresh = MemoryLM.from_pretrained(name)
        edited = MemoryLM.from_pretrained(name)
    fresh.remember("The map is under the stairs.", "Buy milk.", "The key is in the boot.")
    edited.load_memory("old.safetensors")
    if kind is KNNLM:
        for field in ("keys", "tokens", "positions", "log_probs"):
            assert torch.equal(*(getattr(model.memory, field)[: len(model.memory)] for model in (fresh, edited)))
    else:
        assert held_tokens(edited) == held_tokens(fresh)


@each_model
@pytest.mark.parametrize("at_once", [True, False])
def test_a_text_leaves_only_with_the_last_file_that_held_it(kind, hub, at_once):
    def read(*files):
        earlier = ("--memory", "m.safetensors") if Path("m.safetensors").exists() else ()
        assert (
            litloom("generate", "--ckpt", name, *earlier, "--save-memory", "m.safetensors", "--remember", *files) == 0
        )
        return len(json.loads(load_file("m.safetensors")["documents"].numpy().tobytes()))

    name = hub["bytes"] if kind is KNNLM else RELEASED / "memory_lm.ckpt"
    for file in ("a.txt", "b.txt"):
        Path(file).write_text("The key is in the teapot.")
    for files in [("a.txt", "b.txt")] if at_once else [("a.txt",), ("b.txt",)]:
        assert read(*files) == 1
    Path("a.txt").write_text("Buy milk.")
    assert read("a.txt") == 2
    if kind is KNNLM:
        assert names("m.safetensors") == ["b.txt", "a.txt"]
    Path("b.txt").write_text("Buy milk.")
    assert read("b.txt") == 1


def test_a_citation_is_printed_in_its_own_script(hub, capsys):
    text = "می\u200cشود\u3000ключ"
    Path("a.txt").write_text(f"{text} from dusk", encoding="utf-8")
    flags = "--remember", "a.txt", "--prompt", text[:4], "--max-new-tokens", 24, "--sources", "--mixture", 0.9
    assert litloom("generate", "--ckpt", hub["bytes"], *flags) == 0
    assert f"tokens): {text}" in capsys.readouterr().out


def test_released_memories_are_cited_and_added_to():
    model = trusting(KNNLM, str(RELEASED / "backbone"))
    model.load_memory(RELEASED / "datastore.safetensors")
    with pytest.warns(UserWarning, match="document 2 is in the memory already"):
        model.remember("The key is in the blue teapot.", "Buy milk.")
    model.save_memory("m.safetensors")
    model.load_memory("m.safetensors")
    (source,) = model.generate_with_sources("The key is in", 4)[1]
    assert source[:3] == ("notes.txt", 1, "he key is in the")

    small = MemoryLM.from_pretrained(RELEASED / "memory_lm.ckpt")
    small.load_memory(RELEASED / "memory.safetensors")
    small.remember("x" * 301)
    assert held_tokens(small)[0] == sorted(b"he key is in the blue teapot." + b"x" * 300)
