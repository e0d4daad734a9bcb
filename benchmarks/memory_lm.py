"""Reading a text against plain distilgpt2: `KNNLM` with a million keys, and `MemoryLM` with 4,096 slots a layer. Also
the latter's consolidation at ten times the slots.
"""

import copy
import json

import million_keys
import torch
import torch.nn.functional as F
import transformers
from measure import DEVICE, sample, seconds, with_peak_bytes

from litloom.lit_models import MemoryLM, PretrainedWithMemory
from litloom.lit_models.memory_lm.memory.long_term import LongTermMemory

NAME, SLOTS, WINDOW, WINDOWS = "distilbert/distilgpt2", 4096, 128, 8


def enlarged(bank: LongTermMemory, times: int) -> LongTermMemory:
    """The bank of a longer document: the same tokens as often again, in contexts that are no near-duplicates."""
    large = LongTermMemory(times * SLOTS, bank.memory_keys.shape[1]).to(DEVICE)
    for name, buffer in large.state_dict().items():
        if name != "clock":
            buffer.copy_(torch.cat([getattr(bank, name)] * times))
    for part in large.memory_keys.split(SLOTS)[1:]:
        part.copy_(part[:, torch.randperm(part.shape[1])])
    return large


@torch.no_grad()
def main() -> None:
    million, peak = with_peak_bytes(million_keys.figures)
    model = (
        MemoryLM(PretrainedWithMemory(NAME, long_term_memory_slots=SLOTS), kernel="power", scale=4).to(DEVICE).eval()
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE)
    tokens = model.tokenizer.encode(sample("text/shakespeare.txt").read_text()[:40_000])
    model.remember(tokens[: SLOTS + 1])
    assert model.memory[0].occupied.sum() > 0.9 * SLOTS
    windows = iter(range(SLOTS, len(tokens), WINDOW - 1))

    def with_memory() -> None:
        """Everything that `test` does for a window: read, score, credit, evict and write."""
        for _, start in zip(range(WINDOWS), windows, strict=False):
            ids, place = (
                torch.tensor([tokens[start : start + WINDOW]], device=DEVICE),
                torch.tensor([1, start], device=DEVICE),
            )
            model.reader.read_window(ids, document=place[:1], start=place[1:], return_logits=False)

    def without() -> None:
        ids = torch.tensor([tokens[:WINDOW]], device=DEVICE)
        for _ in range(WINDOWS):
            F.cross_entropy(plain(ids, use_cache=False).logits[0, :-1], ids[0, 1:])

    full = copy.deepcopy(model.memory[-1])
    with model.network.using(model.memory):
        ours, theirs = (
            min(times) for times in zip(*([seconds(with_memory), seconds(without)] for _ in range(5)), strict=True)
        )
    small, large = (min(seconds(enlarged(full, times).consolidate_memories) for _ in range(5)) for times in (1, 10))
    figures = {"tokens_per_second": WINDOWS * WINDOW / ours, "plain_tokens_per_second": WINDOWS * WINDOW / theirs}
    figures |= {
        "throughput_ratio": theirs / ours,
        "consolidation_seconds": small,
        "consolidation_growth": large / small,
    }
    figures |= million | {"peak_gigabytes_million": peak / 1e9}
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in figures.items()}))


if __name__ == "__main__":
    main()
