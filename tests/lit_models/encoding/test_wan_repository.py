"""Wan's original repository, as a folder and by name."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from tokenizers import Tokenizer, models, pre_tokenizers

from litloom.lit_models import TextEncoder, UserError
from litloom.lit_models.encoding.loading import load_codec
from litloom.lit_models.world.weights.starting import StartingWeights
from support.running import assert_identical
from support.wan import WORDS, umt5

NAME = "Wan-AI/Wan2.2-TI2V-5B"
READERS = {
    "vae": lambda name: load_codec(name).weights,
    "text": lambda name: TextEncoder(name)(["pick the cube"]).tokens,
    "transformer": lambda name: StartingWeights.read(name).tensors,
}
NEEDED = {"vae": ("Wan2.2_VAE",), "text": ("models_t5", "google/"), "transformer": ("diffusion_pytorch_model",)}


@pytest.mark.parametrize("part", READERS)
def test_it_equals_diffusers_layout_and_only_the_part_in_use_is_fetched(narrow_wan, part, monkeypatch):
    original, fetched = narrow_wan / "original", set()
    files = [path.relative_to(original).as_posix() for path in original.rglob("*") if path.is_file()]

    def download(name, allow_patterns, ignore_patterns, **_):
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            if file not in fetched:
                Path("hub", file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(original / file, Path("hub", file))
            fetched.add(file)
        return "hub"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for name in (original, NAME):
        assert_identical(READERS[part](name), READERS[part](narrow_wan / "diffusers"))
    assert fetched - {"config.json"} == {file for file in files if file.startswith(NEEDED[part])}


def test_both_layouts_give_the_same_sizes(narrow_wan):
    assert StartingWeights.read(narrow_wan / "original").sizes == StartingWeights.read(narrow_wan / "diffusers").sizes


def test_a_missing_part_and_an_image_model_are_named(narrow_wan):
    folder = shutil.copytree(narrow_wan / "original", Path("wan"), ignore=shutil.ignore_patterns("*_VAE.pth"))
    with pytest.raises(UserError, match=r"without its Wan\*_VAE.pth"):
        load_codec(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("ti2v", "i2v"))
    with pytest.raises(UserError, match="model_type i2v"):
        StartingWeights.read(folder)


def test_a_tokenizer_without_a_models_config_keeps_its_byte_fallback():
    words = [*WORDS[:4], "▁", "<0xC3>", "<0xB1>"]
    rules = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=2, byte_fallback=True))
    rules.pre_tokenizer = pre_tokenizers.Metaspace()
    Path("tokenizer").mkdir()
    rules.save("tokenizer/tokenizer.json")
    Path("tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "pad_token": "<pad>"}')
    umt5().save_pretrained("encoder")
    encoder = TextEncoder("encoder", "tokenizer")
    assert encoder.tokenizer("pick ñ")["input_ids"] == [3, 4, 5, 6]
    assert torch.equal(encoder(["pick ñ", "pick"]).mask.sum(dim=1), torch.tensor([4, 1]))


def test_a_tokenizers_fingerprint_stays_what_released_caches_recorded():
    from transformers import AutoTokenizer

    scores = (-10 * torch.rand(200)).tolist()
    words = [*WORDS, *(f"▁w{n}" for n in range(200 - len(WORDS)))]
    Path("tokenizer").mkdir()
    Tokenizer(models.Unigram(list(zip(words, scores, strict=True)), unk_id=2)).save("tokenizer/tokenizer.json")
    Path("tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "pad_token": "<pad>"}')
    umt5().save_pretrained("encoder")
    vocabulary = json.loads(AutoTokenizer.from_pretrained("tokenizer").backend_tokenizer.to_str())["model"]["vocab"]
    released = hashlib.sha256(json.dumps([vocabulary, None]).encode()).hexdigest()[:32]
    assert TextEncoder("encoder", "tokenizer").settings()["tokenizer"]["fingerprint"] == released
