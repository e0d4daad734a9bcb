"""JSON and JSON Lines as people save them, with errors that name the line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..lit_models.core.checkpoint import require_real_file
from ..lit_models.core.errors import UserError

MAX_BYTES = 2**30
MAX_LINE = 2**27


def _require_within(path: Path, limit: int) -> None:
    require_real_file(path)
    if path.stat().st_size > limit:
        raise UserError(f"{path} is {path.stat().st_size:,} bytes, and the limit for such a file is {limit:,}.")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8 text, with or without a BOM."""
    _require_within(path, limit)
    with _opened(path) as file:
        return file.read()


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    require_real_file(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def text_parts(path: Path) -> Iterator[str]:
    """The same, of any length, a part at a time."""
    with _opened(path) as file:
        while part := file.read(2**20):
            if "\0" in part:
                raise UserError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as UTF-8.")
            yield part


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        hint = "Save it as UTF-8." if "\0" in text else "Correct it."
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}). {hint}") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, line {first_line}: a value is nested too deeply, or is too long.") from error


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path)


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    with _opened(path) as file:
        lines = enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1)
        for position, (number, line) in enumerate(pair for pair in lines if pair[1].strip()):
            if position == 0 and line.lstrip().startswith("["):
                yield from ((f"{path}, entry {entry}", value) for entry, value in enumerate(read_json(path), 1))
                return
            if position == 0 and line.strip() == "{":  # One object, over several lines.
                yield f"{path}, line {number}", read_json(path)
                return
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters.")
            yield f"{path}, line {number}", _parse(line.rstrip("\n"), path, number)


def iter_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file of any length, or of a JSON array, each with its place for messages."""
    for place, value in _values(path):
        if not isinstance(value, dict):
            raise UserError(f"{place}: expected a JSON object.")
        yield place, value


def read_records(path: Path) -> list[tuple[str, dict[str, Any]]]:
    _require_within(path, MAX_BYTES)
    return list(iter_records(path))


def whole_number(record: dict[str, Any], key: str, place: str) -> int:
    """A field that counts something."""
    value = record.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise UserError(f"{place}: {key} is {'missing' if value is None else repr(value)}; it must be a whole number.")
    return int(value)
