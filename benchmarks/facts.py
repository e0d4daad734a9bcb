"""How many of 50 made-up facts, planted through a whole book, `generate --remember` gives back, with no training.

A fact counts if the greedy continuation begins with its whole answer, or for a reworded prompt, holds it.
"""

import json
import random
import tempfile
from pathlib import Path

from measure import DEVICE, sample

from litloom.cli import main as litloom
from litloom.lit_models import KNNLM, FrozenLM

MODEL, FACTS = "distilbert/distilgpt2", 50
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
    facts = [(FORMS[number % len(FORMS)], name()) for number in range(FACTS)]
    return [(own.format(subject), other.format(subject), answers[kind]()) for (own, other, kind), subject in facts]


def planted(book: str, facts: list[tuple[str, str, str]]) -> str:
    """Each fact ends a paragraph, at even distances."""
    paragraphs = book.split("\n\n")
    for number, (words, _, answer) in enumerate(facts):
        paragraphs[(2 * number + 1) * len(paragraphs) // (2 * len(facts))] += f" {words} {answer}."
    return "\n\n".join(paragraphs)


def recall(model: KNNLM, facts: list[tuple[str, str, str]], lines: list[str]) -> dict[str, float]:
    own = reworded = cited = 0
    for words, other, answer in facts:
        text, sources = model.generate_with_sources(words, 12)
        own += text.startswith(f" {answer}")
        cited += bool(sources) and f"{words} {answer}" in lines[sources[0].line - 1]
        reworded += answer in model.generate(other, 12)
    return {"own_words": own / len(facts), "reworded": reworded / len(facts), "first_source_right": cited / len(facts)}


def main(work: Path) -> None:
    facts, book, memory = made_up_facts(random.Random(0)), work / "book.txt", work / "book.safetensors"
    book.write_text(planted(sample("text/frankenstein.txt").read_text(encoding="utf-8-sig"), facts))
    litloom(["generate", "--ckpt", MODEL, "--remember", book, "--save-memory", memory, "--device", DEVICE.type])
    model = KNNLM(FrozenLM(MODEL)).to(DEVICE)
    model.load_memory(memory)
    figures = recall(model, facts, book.read_text().split("\n"))
    print(json.dumps({"device": DEVICE.type, "tokens": len(model.memory), **figures}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
