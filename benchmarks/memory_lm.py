"""Reading a text against plain distilgpt2: `KNNLM` with a million keys, and `MemoryLM` with 4,096 slots a layer. Also
the latter's consolidation at ten times the slots.
"""

import copy
import json
from itertools import islice

import million_keys
import torch
import torch.nn.functional as F
import transformers
from measure import DEVICE, real_or_tiny, rounded, sample, seconds, seconds_in_turns, with_peak_bytes

from litloom.lit_models import MemoryLM, PretrainedWithMemory
from litloom.lit_models.memory_lm.memory.long_term import LongTermMemory

NAME = "distilbert/distilgpt2"
SLOTS = real_or_tiny(4096, 128)
WINDOW = real_or_tiny(128, 32)
WINDOWS = real_or_tiny(8, 2)
REPEATS = real_or_tiny(5, 1)


def enlarged(bank: LongTermMemory, times: int) -> LongTermMemory:
    """The bank of a longer document: the same tokens as often again, in contexts that are no near-duplicates."""
    large = LongTermMemory(times * SLOTS, bank.memory_keys.shape[1]).to(DEVICE)
    for name, buffer in large.state_dict().items():
        if name != "clock":
            buffer.copy_(torch.cat([getattr(bank, name)] * times))
    for part in large.memory_keys.split(SLOTS)[1:]:
        part.copy_(part[:, torch.randperm(part.shape[1])])
    return large


def consolidation_seconds(bank: LongTermMemory, times: int) -> float:
    return min(seconds(enlarged(bank, times).consolidate_memories) for _ in range(REPEATS))


@torch.no_grad()
def main() -> None:
    million, peak = with_peak_bytes(million_keys.figures)
    network = PretrainedWithMemory(NAME, long_term_memory_slots=SLOTS, window=WINDOW)
    model = MemoryLM(network, kernel="power", scale=4).to(DEVICE).eval()
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE)
    tokens = model.tokenizer.encode(sample("text/shakespeare.txt").read_text()[:40_000])
    model.remember(tokens[: SLOTS + 1])
    assert model.memory[0].occupied.sum() > 0.9 * SLOTS
    windows = iter(range(SLOTS, len(tokens), WINDOW - 1))

    def with_memory() -> None:
        """Everything that `test` does for a window: read, score, credit, evict and write."""
        for start in islice(windows, WINDOWS):
            ids = torch.tensor([tokens[start : start + WINDOW]], device=DEVICE)
            place = torch.tensor([1, start], device=DEVICE)
            model.reader.read_window(ids, document=place[:1], start=place[1:], return_logits=False)

    def without() -> None:
        ids = torch.tensor([tokens[:WINDOW]], device=DEVICE)
        for _ in range(WINDOWS):
            F.cross_entropy(plain(ids, use_cache=False).logits[0, :-1], ids[0, 1:])

    full = copy.deepcopy(model.memory[-1])
    with model.network.using(model.memory):
        our_times, their_times = seconds_in_turns([with_memory, without], REPEATS)
    ours = min(our_times)
    theirs = min(their_times)
    small = consolidation_seconds(full, 1)
    large = consolidation_seconds(full, 10)
    figures = {
        "device": DEVICE.type,
        "tokens_per_second": WINDOWS * WINDOW / ours,
        "plain_tokens_per_second": WINDOWS * WINDOW / theirs,
        "throughput_ratio": theirs / ours,
        "consolidation_seconds": small,
        "consolidation_growth": large / small,
        **million,
        "peak_gigabytes_million": peak / 1e9,
    }
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    main()
