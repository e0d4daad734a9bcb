"""WorldPlay's discrete camera commands: a label is 9·move + turn."""

MOVES = ("", "forward", "back", "right", "left", "forward right", "forward left", "back right", "back left")
TURNS = ("", "right", "left", "up", "down", "right up", "right down", "left up", "left down")
ACTION_LABELS = len(MOVES) * len(TURNS)


def label_name(label: int) -> str:
    move, turn = MOVES[label // 9], TURNS[label % 9]
    return ", ".join(f"{verb} {way}" for verb, way in (("move", move), ("turn", turn)) if way) or "stand still"
