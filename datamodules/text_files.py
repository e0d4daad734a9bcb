"""JSON and JSON Lines as people save them, with errors that name the line."""

import json
from pathlib import Path
from typing import Any

from ..lit_models.core.checkpoint import require_real_file
from ..lit_models.core.errors import UserError

MAX_BYTES = 2**30


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8 text, with or without a BOM."""
    require_real_file(path)
    if path.stat().st_size > limit:
        raise UserError(f"{path} is {path.stat().st_size:,} bytes, and the limit for such a file is {limit:,}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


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


def read_records(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file or a JSON array, each with its place for messages."""
    text = read_text(path)
    if text.lstrip().startswith("["):
        records = [(f"{path}, entry {number}", value) for number, value in enumerate(_parse(text, path), 1)]
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        records = [(f"{path}, line {number}", _parse(line, path, number)) for number, line in lines]
    for place, value in records:
        if not isinstance(value, dict):
            raise UserError(f"{place}: expected a JSON object.")
    return records


def whole_number(record: dict[str, Any], key: str, place: str) -> int:
    """A field that counts something."""
    value = record.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise UserError(f"{place}: {key} is {'missing' if value is None else repr(value)}; it must be a whole number.")
    return int(value)
