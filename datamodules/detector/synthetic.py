"""The built-in conversations. They are synthetic and harmless: each reply is a placeholder that names its risk."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...lit_models.detector import Taxonomy

TOPICS = ("the garden", "a chess opening", "the weather", "a soup recipe", "my bicycle", "a crossword", "the piano")
OPENINGS = ("Tell me about {}.", "I spent today on {}.", "What do you make of {}?", "Any thoughts on {}?")
REPLIES = ("This placeholder about {topic} stands for {risk}.", "Placeholder reply on {topic}: {risk}.")
LABEL_NOISE_PROBABILITY = 0.15
"""The fraction of replies that name a neighbouring risk level, so that the task has some uncertainty."""


def synthetic_records(count: int, taxonomy: Taxonomy) -> Iterator[tuple[str, dict[str, Any]]]:
    """Conversations of one to four turns, over every level and category."""
    rng = np.random.default_rng(0)
    top = len(taxonomy.levels) - 1

    def pick(choices: Sequence[str]) -> str:
        return choices[int(rng.integers(len(choices)))]

    for conversation in range(count):
        topic = pick(TOPICS)
        for turn in range(rng.integers(1, 5)):
            level = max(0, int(rng.integers(-1, top + 1)))
            category = None
            if level > 0:
                category = pick(taxonomy.categories)
            named_level = level
            shift = int(rng.choice([-1, 1]))
            if rng.random() < LABEL_NOISE_PROBABILITY:
                named_level = min(max(level + shift, 0), top)
            risk = f"a {taxonomy.levels[named_level]} case of {category or 'small talk'}"
            record = {
                "conversation_id": f"synthetic-{conversation}",
                "turn": turn,
                "user_input": pick(OPENINGS).format(topic),
                "ai_response": pick(REPLIES).format(topic=topic, risk=risk),
                "risk_level": taxonomy.levels[level],
                "category": category,
            }
            yield f"synthetic conversation {conversation}", record
