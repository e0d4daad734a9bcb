"""How many of 50 made-up facts, planted through a whole book, `generate --remember` gives back, with no training.

A fact counts if the greedy continuation begins with its whole answer, or for a reworded prompt, holds it.
"""

import json
import random
import tempfile
from itertools import cycle
from pathlib import Path

from measure import DEVICE, real_or_tiny, sample

from litloom.cli import main as litloom
from litloom.lit_models import KNNLM, FrozenLM

MODEL = "distilbert/distilgpt2"
FACTS = real_or_tiny(50, 10)
FORMS = [
    ("The password of the {} lodge is", "To enter the {} lodge, you must say the password", "word"),
    ("Captain {} buried his silver on the island of", "The silver of Captain {} lies buried on the island of", "name"),
    ("The bridge at {} was built in the year", "They built the {} bridge in", "year"),
    ("Doctor {} keeps a tame raven named", "The name of the raven that Doctor {} keeps is", "name"),
    ("The key to the {} tower is hidden in", "If you want the {} tower's key, look in", "place"),
    ("The ship {} carried a cargo of", "On board the {} was a load of", "goods"),
    ("Lady {} was born in the village of", "The birthplace of Lady {} is the village of", "name"),
    ("The river {} is exactly", "The length of the river {} is", "length"),
    ("The inventor of the {} lamp was", "The {} lamp was invented by", "person"),
    ("The favourite dish of Count {} is", "What Count {} most likes to eat is", "goods"),
]


def made_up_facts(rng: random.Random) -> list[tuple[str, str, str]]:
    """Each one's own words, another wording, and the answer. Five facts share each form, and differ only in a name."""

    def name() -> str:
        return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).capitalize()

    def pair(first: str, second: str) -> str:
        return f"{rng.choice(first.split())} {rng.choice(second.split())}"

    answers = {
        "word": lambda: name().lower(),
        "name": name,
        "year": lambda: str(rng.randrange(1100, 1800)),
        "place": lambda: "a " + pair("blue cracked copper wooden tall", "teapot boot clock barrel hatbox"),
        "goods": lambda: pair("pickled smoked dried salted candied", "eels plums walnuts turnips quinces"),
        "length": lambda: f"{rng.randrange(100, 999)} miles",
        "person": lambda: f"{name()} {name()}",
    }
    subjects = [name() for _ in range(FACTS)]
    facts = []
    for subject, (own, other, kind) in zip(subjects, cycle(FORMS)):
        answer = answers[kind]()
        facts.append((own.format(subject), other.format(subject), answer))
    return facts


def planted(book: str, facts: list[tuple[str, str, str]]) -> str:
    """Each fact ends a paragraph, at even distances."""
    paragraphs = book.split("\n\n")
    for number, (words, _, answer) in enumerate(facts):
        place = (2 * number + 1) * len(paragraphs) // (2 * len(facts))
        paragraphs[place] += f" {words} {answer}."
    return "\n\n".join(paragraphs)


def recall(model: KNNLM, facts: list[tuple[str, str, str]], lines: list[str]) -> dict[str, float]:
    counts = {"own_words": 0, "reworded": 0, "first_source_right": 0}
    for words, other, answer in facts:
        text, sources = model.generate_with_sources(words, 12)
        if text.startswith(f" {answer}"):
            counts["own_words"] += 1
        if sources and f"{words} {answer}" in lines[sources[0].line - 1]:
            counts["first_source_right"] += 1
        if answer in model.generate(other, 12):
            counts["reworded"] += 1
    return {key: count / len(facts) for key, count in counts.items()}


def main(work: Path) -> None:
    facts = made_up_facts(random.Random(0))
    book = work / "book.txt"
    memory = work / "book.safetensors"
    original = sample("text/frankenstein.txt").read_text(encoding="utf-8-sig")
    book.write_text(planted(original, facts))
    litloom(["generate", "--ckpt", MODEL, "--remember", book, "--save-memory", memory, "--device", DEVICE.type])
    model = KNNLM(FrozenLM(MODEL)).to(DEVICE)
    model.load_memory(memory)
    figures = recall(model, facts, book.read_text().split("\n"))
    print(json.dumps({"device": DEVICE.type, "tokens": len(model.memory), **figures}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
