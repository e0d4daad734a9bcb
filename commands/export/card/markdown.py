"""Writing Markdown in which a user's own text, such as a camera's name or a task, stays text."""

import re
from collections.abc import Iterable, Sequence

_MARKUP = re.compile(r"[\\`*\[\]<>&|#~$]|(?<![^\W_])_|_(?![^\W_])")
"""The characters that can begin markup. An underscore cannot if it lies between letters or digits."""


def plain(text: str) -> str:
    """Return text for the middle of a line. Unlike a backslash, a character reference works in every renderer."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", _one_line(text))


def code(text: str) -> str:
    """Return text as inline code, which is also safe in a table's cell."""
    line = _one_line(text)
    if not line or "`" in line or "|" in line:
        return f"<code>{plain(line)}</code>"
    return f"`{line}`"


def _one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.strip()


def codes(texts: Iterable[str]) -> str:
    return ", ".join(code(text) for text in texts)


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def fenced(language: str, lines: Iterable[str]) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
