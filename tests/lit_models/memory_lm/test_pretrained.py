"""With its memory off, a Hugging Face model tokenises, scores, generates and stops as transformers does."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from litloom.datamodules import TextDataModule
from litloom.lit_models import MemoryLM, PretrainedWithMemory
from litloom.lit_models.memory_lm.common import tokens
from support.running import litloom, plain_trainer

TEXT = "a cab bad ace faded beef"
TEMPLATES = {"gpt2": "$A", "llama": "<s> $A", "mistral": "<s> $A </s>"}


def saved(kind, **generation):
    """A model with a tokenizer of letters in SentencePiece's style, and transformers' own view of both."""
    pieces = ["<unk>", "<s>", "</s>", *"▁abcdef", *(f"▁{letter}" for letter in "abcdef")]
    letters = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    letters.post_processor = processors.TemplateProcessing(TEMPLATES[kind], special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, bos_token="<s>", eos_token="</s>")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 1} if kind != "gpt2" else {}
    ids = {"vocab_size": len(pieces), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.5}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **ids))
    model.generation_config.update(**generation)
    for part in (tokenizer, model):
        part.save_pretrained("hub")
    ours = MemoryLM(PretrainedWithMemory("./hub", window=64), mixture=0.0, adaptive=False).eval()
    return ours, model.eval(), transformers.AutoTokenizer.from_pretrained("hub")


def continued(model, tokenizer, prompt):
    ids = torch.tensor([tokenizer(prompt).input_ids])
    whole = model.generate(ids, do_sample=False, max_new_tokens=20)[0].tolist()
    ends = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    texts = (
        tokenizer.decode(part, skip_special_tokens=True)
        for part in (whole[: -1 if whole[-1] in ends else None], ids[0])
    )
    return str.removeprefix(*texts)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral"])
def test_it_tokenises_and_scores_alike(kind, monkeypatch):
    ours, model, tokenizer = saved(kind)
    ids = torch.tensor([tokenizer(TEXT).input_ids])
    Path("text.jsonl").write_text(json.dumps({"text": TEXT}))
    data = TextDataModule("text.jsonl", test_path="text.jsonl", batch_size=1)
    (scores,) = plain_trainer().test(ours, data, verbose=False)
    assert scores["test/loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4)
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 32)
    assert ours.tokenizer.encode(f"{TEXT} " * 9) == tokenizer(f"{TEXT} " * 9).input_ids


@pytest.mark.parametrize(
    "generation",
    [{}, {"eos_token_id": [2, 5, 11]}, {"repetition_penalty": 1.5, "min_new_tokens": 9}, {"no_repeat_ngram_size": 2}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_it_generates_and_stops_alike_even_from_an_export(kind, generation):
    ours, model, tokenizer = saved(kind, **generation)
    expected = [continued(model, tokenizer, prompt) for prompt in TEXT.split()]
    assert [ours.generate(prompt, 20) for prompt in TEXT.split()] == expected
    (trainer := plain_trainer()).validate(
        ours, torch.utils.data.DataLoader([{"input_ids": torch.arange(9)}]), verbose=False
    )
    trainer.save_checkpoint("model.ckpt")
    assert litloom("export", "--ckpt", "model.ckpt", "--out", "export") == 0
    Path("hub").rename("gone")
    assert [MemoryLM.from_pretrained("export").generate(prompt, 20) for prompt in TEXT.split()[:2]] == expected[:2]


def test_a_vanishing_temperature_is_greedy():
    ours, *_ = saved("llama")
    assert ours.generate("a cab", 9, temperature=1e-40) == ours.generate("a cab", 9)
