"""Reading text, JSON and JSON Lines files, with error messages that give the line number."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import require_real_file

MAX_BYTES = 2**30
MAX_LINE = 2**27
RECORD_SUFFIXES = frozenset({".jsonl", ".ndjson", ".json"})
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
"""The zero bytes of UTF-16, and what `surrogateescape` makes of bytes that are not UTF-8."""


def require_within(path: Path, limit: int = MAX_BYTES) -> None:
    require_real_file(path)
    size = path.stat().st_size
    if size > limit:
        raise UserError(f"{path} is {size:,} bytes, and the limit for such a file is {limit:,}. Give a smaller one.")


def _open(path: Path) -> TextIO:
    """Open with `surrogateescape`, so `_checked` can report a bad byte's line. A decoding error would not give it."""
    require_real_file(path)
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _checked(text: str, path: Path, first_line: int = 1) -> str:
    if text.isascii() and "\0" not in text:  # This is far quicker than the search.
        return text
    bad = _NOT_TEXT.search(text)
    if bad:
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: not UTF-8 text (byte {ord(bad[0]) % 256:#04x}). Save it as UTF-8.")
    return text


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8 text, with or without a BOM."""
    require_within(path, limit)
    return "".join(text_parts(path))


def text_parts(path: Path) -> Iterator[str]:
    """Yield a UTF-8 file of any length in chunks."""
    with _open(path) as file:
        line = 1
        while part := file.read(2**20):
            yield _checked(part, path, line)
            line += part.count("\n")


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dictionary, and refuse a duplicate key with different values. `dict` would silently keep the last."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value is not found[key] and value != found[key]:
                raise UserError(f"{key[:40]!r} is given twice, with different values. Remove one.")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unambiguous)


def _parse(text: str, path: Path, line: int | None = None) -> Any:
    """Parse JSON: a whole file's text, or the text of line number `line`."""
    place = path if line is None else f"{path}, line {line}"
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 16].partition("\n")[0]
        if not found:
            fault = "it ends too early"
            remedy = "Complete it, or get a whole copy."
        elif error.msg == "Extra data":
            fault = f"{found!r} follows a whole value"
            remedy = "Give one array, or for records one object a line."
        else:
            fault = f"{error.msg.removesuffix(' at')} at {found!r}, column {error.colno}"
            remedy = "JSON takes double quotes, and no comments or trailing commas."
        if line is None:
            line = error.lineno
        raise UserError(f"{path}, line {line}: not valid JSON ({fault}). {remedy}") from error
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
    except RecursionError as error:
        raise UserError(f"{place}: a value is nested too deeply. Flatten or remove it.") from error
    except ValueError as error:
        raise UserError(f"{place}: a number has too many digits. Correct it.") from error


def read_json(path: Path) -> Any:
    text = read_text(path)
    if not text or text.isspace():
        raise UserError(f"{path} is empty. Save or download it again.")
    return _parse(text, path)


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the non-blank lines with their numbers. An overlong line is truncated, and the caller must refuse it."""
    with _open(path) as file:
        number = 0
        while line := file.readline(MAX_LINE + 1):
            number += 1
            line = line.removesuffix("\n")
            if len(line) > MAX_LINE:
                yield number, line
                continue
            line = line.removeprefix("\ufeff")  # Files that were joined with `cat` have a BOM at the start of each.
            if line.strip():
                yield number, line


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    for position, (number, line) in enumerate(_lines(path)):
        if position == 0 and line.lstrip().startswith("["):
            for entry, value in enumerate(read_json(path), 1):
                yield f"{path}, entry {entry}", value
            return
        if position == 0 and line.strip() == "{":  # One object, over several lines.
            yield f"{path}, line {number}", read_json(path)
            return
        if len(line) > MAX_LINE:
            raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters. Split it.")
        text = _checked(line, path, number)
        yield f"{path}, line {number}", _parse(text, path, number)


def fields(record: Mapping[str, Any], place: object) -> dict[str, Any]:
    """Normalise keys (`Video Path` becomes `video_path`), and drop values that are null or pandas' NaN."""
    pairs = []
    for key, value in record.items():
        is_nan = value != value
        if value is None or is_nan:
            continue
        words = key.lower().replace("-", " ").split()
        pairs.append(("_".join(words), value))
    try:
        return _unambiguous(pairs)
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def iter_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (location for error messages, `fields`) for each object in a JSON Lines file or a JSON array."""
    for place, value in _values(path):
        if not isinstance(value, dict):
            raise UserError(f"{place}: expected a JSON object.")
        yield place, fields(value, place)


def read_records(path: Path) -> list[tuple[str, dict[str, Any]]]:
    require_within(path)
    return list(iter_records(path))


def whole_number(record: dict[str, Any], key: str, place: str) -> int:
    """Return `record[key]` as a non-negative integer, or raise `UserError`."""
    value = record.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        shown = "missing" if value is None else repr(value)
        raise UserError(f"{place}: {key} is {shown}; it must be a whole number.")
    return int(value)
