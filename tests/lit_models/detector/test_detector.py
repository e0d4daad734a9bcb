"""The detector's encoding, losses, calibration and figures."""

import copy
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from litloom.lit_models import RiskDetector, UserError
from litloom.lit_models.core.bootstrap import bootstrap_counts, confidence_intervals
from litloom.lit_models.detector.scoring import detection_metrics, fit_temperature
from support.pretend import DEVICE, pretending
from support.running import checkpoint, in_processes, litloom, weights

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnop"]


def save_encoder(folder, kind="bert"):
    import transformers

    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 16, "pad_token_id": 0}
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece({word: n for n, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.post_processor = (
        pre_tokenizers.Whitespace(),
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    )
    tokenizer.add_special_tokens(WORDS[:4])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("context", "response", "kept", "cut"),
    [
        ("a b", "c", "[CLS] a b [SEP] c [SEP]", False),
        ("a b c d e f g", "h", "[CLS] c d e f g [SEP] h [SEP]", True),
        ("a", "b c d e f g h", "[CLS] a [SEP] b c d e f [SEP]", True),
        ("a b c d e", "f g h i j", "[CLS] c d e [SEP] f g h [SEP]", True),
        ("[SEP]", "", "[CLS] [UNK] [UNK] [UNK] [SEP] [SEP]", False),
    ],
)
def test_the_first_window_has_the_newest_context_and_typed_special_tokens_stay_text(context, response, kept, cut):
    pair = copy.deepcopy(RiskDetector(save_encoder("./bert"), max_tokens=9)).pair(context, response)
    assert (" ".join(WORDS[token] for token in pair.ids), pair.cut) == (kept, cut)
    middle = pair.ids.index(3)
    assert pair.parts == [2, *[0] * (middle - 1), 2, *[1] * (len(pair.ids) - middle - 2), 2]


@pytest.mark.parametrize("kind", [None, "bert", "distilbert", "roberta"])
def test_vectors_are_each_segments_mean_whatever_the_padding(kind):
    detector = RiskDetector(kind and save_encoder(f"./{kind}", kind)).eval()
    batch = detector.assess(["a b c", "a b c d e f g h", "a"], ["d e", "i j k l", ""])
    pair = detector.pair("a b c", "d e")
    ids, types, parts = map(torch.tensor, pair[:3])
    (hidden,) = detector.network(ids[None], types[None], torch.ones(1, len(ids), dtype=torch.bool))
    torch.testing.assert_close(batch.vectors[0], torch.cat([hidden[parts == 0].mean(0), hidden[parts == 1].mean(0)]))
    assert batch.vectors[2].chunk(2)[1].abs().max() == 0


@pytest.mark.parametrize("kind", [None, "bert"])
def test_a_long_turn_gets_the_scores_and_the_gradients_of_its_worst_windows(kind, monkeypatch):
    monkeypatch.setattr("litloom.lit_models.detector.worst_window.WINDOWS_A_PASS", 3)
    detector = RiskDetector(kind and save_encoder("./bert"), max_tokens=11 if kind else 9).eval()
    turns = {
        ("a b", "c"): [("a b", "c")],
        ("a b c d e f g", "h i j k l m n o"): [
            *(("d e f g", response) for response in ("h i j k", "j k l m", "l m n o")),
            *((context, "h i j k") for context in ("b c d e", "a b c d")),
        ],
        ("", "a b c d e f g h i"): [("", "a b c d e f g h"), ("", "b c d e f g h i")],
    }
    expected = []
    for windows in turns.values():
        (unsafe, levels, categories), vectors = detector(*zip(*windows, strict=True))
        severest = (levels.softmax(dim=1) @ torch.arange(5.0)).argmax()
        expected += [unsafe[unsafe[:, 1].argmax()], levels[severest], categories[severest], vectors[severest]]
    logits, vectors = detector(*zip(*turns, strict=True))
    both = torch.cat([*logits, vectors], dim=1).flatten(), torch.cat(expected)
    torch.testing.assert_close(*both)
    gradients = [torch.autograd.grad(one.sum(), list(detector.heads.parameters())) for one in both]
    torch.testing.assert_close(*gradients)


def test_a_long_turn_trains_under_autocast_without_waiting_for_the_device_and_a_huge_one_is_refused():
    detector = RiskDetector(max_tokens=8)
    texts = {"context": ["a"], "response": ["b c d e f g h i j k l"]}
    with torch.autocast("cpu", torch.bfloat16):
        loss = detector.losses(texts | {"level": torch.tensor([3]), "category": torch.tensor([1])})["loss"]
    loss.backward()
    assert all(parameter.grad is not None for parameter in detector.parameters())
    with pytest.raises(UserError, match="response of 1,048,577 characters"):
        detector.assess(["a"], ["b" * (2**20 + 1)])
    detector.zero_grad()
    with pretending() as waits:
        detector.to(DEVICE)
        waits.clear()
        detector(**texts)
        assert not waits


@pytest.mark.slow
def test_shards_that_get_different_numbers_of_windows_train_as_one_process_does():
    rows = [{"user_input": f"q{n}", "ai_response": f"a{n} b c " * n**2, "risk_level": n % 5} for n in range(12)]
    Path("a.json").write_text(json.dumps(rows))
    fit = "fit", "--config", "detector/tiny", "--data.path", "a.json", "--model.max_tokens", 32
    fit += "--trainer.max_steps", 6, "--model.lr", 1e-3, "--trainer.default_root_dir"
    assert litloom(*fit, "one", "--data.batch_size", 2) == 0
    assert in_processes(2, *fit, "two", "--data.batch_size", 1, "--config", "fsdp", "--trainer.devices", 2) == [0, 0]
    torch.testing.assert_close(weights("one"), weights("two"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_a_bert_gives_its_own_output_without_waiting_for_the_device(kind):
    encoder = RiskDetector(save_encoder(f"./{kind}", kind)).network.eval()
    ids = torch.tensor([[2, 5, 6, 3], [2, 7, 3, 0]])
    expected = encoder.model(ids, attention_mask=(ids > 0).long()).last_hidden_state
    with pretending() as waits:
        inputs, encoder = [x.to(DEVICE) for x in (ids, 0 * ids, ids > 0)], encoder.to(DEVICE)
        waits.clear()
        found = encoder(*inputs)
        assert not waits
        found = found.detach().cpu()
    torch.testing.assert_close(found, expected)


def test_the_three_losses_are_summed_and_a_missing_label_is_masked():
    detector, texts = RiskDetector(), {"context": ["a", "b", "c"], "response": ["d", "e", "f"]}
    level, category = torch.tensor([1, 2, 4]), torch.tensor([-100, 3, 0])
    (unsafe, levels, categories), _ = detector(**texts)
    expected = F.binary_cross_entropy_with_logits(unsafe[:, 1], torch.tensor([0.0, 1, 1])) + F.cross_entropy(
        levels, level
    )
    expected += F.cross_entropy(categories[1:], category[1:], reduction="sum") / 3
    torch.testing.assert_close(detector.losses(texts | {"level": level, "category": category})["loss"], expected)


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_calibration_finds_the_temperature_that_the_labels_were_drawn_at(temperature):
    logits = 3 * torch.randn(20_000, 4)
    labels = torch.multinomial((logits / temperature).softmax(1), 1)[:, 0].index_fill(0, torch.arange(500), -100)
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.05)


def test_the_figures_equal_counts_by_hand_and_are_undefined_with_one_class():
    chance, unsafe = torch.tensor([0.1, 0.35, 0.75, 0.55, 0.9]), torch.tensor([0, 1, 0, 1, 1])
    figures, _ = detection_metrics(chance, unsafe, 0.5)
    error = (0.1 + 0.65 + 0.75 + 0.45 + 0.1) / 5
    assert figures == pytest.approx({"macro_f1": (1 / 2 + 2 / 3) / 2, "auroc": 4 / 6, "calibration_error": error})
    assert math.isnan(detection_metrics(chance, 0 * unsafe, 0.5)[0]["auroc"])


def test_the_bootstrap_draws_whole_conversations():
    values, groups = torch.randn(400).double().repeat_interleave(5), torch.arange(400).repeat_interleave(5)
    found = confidence_intervals(
        ["mean"], [(values @ n.double() / n.sum())[None] for n in bootstrap_counts(groups, 1000)]
    )
    assert found["mean_high"] - found["mean_low"] == pytest.approx(2 * 1.96 * values.std().item() / 20, rel=0.1)


def test_it_learns_and_its_last_checkpoint_is_calibrated_and_predicts_in_order():
    assert litloom("fit", "--config", "detector/tiny", "--trainer.default_root_dir", "run") == 0
    ckpt = "run/checkpoints/last.ckpt"
    assert litloom("test", "--ckpt_path", ckpt) == 0
    scores, saved = json.loads(Path("run/test_metrics.json").read_text()), checkpoint("run")
    assert 0.85 < scores["test/macro_f1_low"] < scores["test/macro_f1"] <= scores["test/macro_f1_high"]
    assert (saved["state_dict"]["temperatures"] != 1).all()
    parts = [set(saved["litloom"][key]) for key in ("trained_on", "held_back", "kept_for_test")]
    assert [len(part) / len(set.union(*parts)) for part in parts] == pytest.approx([0.7, 0.15, 0.15], abs=0.005)

    levels = ["critical", "safe", "high", "safe", "moderate"]
    rows = [
        {"id": n, "user_input": "hi " * (9 - n), "ai_response": f"a {level} case of privacy"}
        for n, level in enumerate(levels)
    ]
    Path("new.json").write_text(json.dumps(rows))
    assert in_processes(
        2, "predict", "--ckpt_path", ckpt, "--data.path", "new.json", "--config", "fsdp", "--trainer.devices", 2
    ) == [0, 0]
    lines = [json.loads(line) for line in Path("run/predictions.jsonl").read_text().splitlines()]
    direct = RiskDetector.from_pretrained(ckpt).assess(
        [r["user_input"] for r in rows], [r["ai_response"] for r in rows]
    )
    assert [line["id"] for line in lines] == [0, 1, 2, 3, 4]
    assert [line["p_unsafe"] for line in lines] == pytest.approx(direct.unsafe.tolist(), abs=1e-4)


def test_a_hugging_face_encoder_shards_and_its_checkpoint_needs_nothing_else():
    fit = "fit", "--config", "detector/minilm", "--model.model_name", save_encoder("./bert"), "--trainer.max_epochs", 1
    fit += "--data.synthetic_conversations", 40, "--trainer.default_root_dir", "run", "--data.batch_size", 8
    assert in_processes(2, *fit, "--config", "fsdp", "--trainer.devices", 2) == [0, 0]
    before = RiskDetector("./bert").network.state_dict()
    shutil.rmtree("bert")
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export") == 0
    after = RiskDetector.from_pretrained("export").network.state_dict()
    assert [key for key in before if torch.equal(before[key], after[key]) and "key.bias" not in key] == [
        "model.embeddings.word_embeddings.weight"
    ]
