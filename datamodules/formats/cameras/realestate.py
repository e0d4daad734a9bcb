"""RealEstate10K's pose files (Zhou et al., 2018): a video's address, and then a line for each frame."""

import re
from pathlib import Path

import numpy as np

from ....lit_models.core.errors import UserError
from ..arrays import as_rigid
from ..text_files import read_text
from .frames import PosedFrame
from .lenses import Lens

COLUMNS = 19
_BEGINNING = re.compile(rb"\W*(http\S+\s+[0-9]+\s+[0-9]\.[0-9]|[0-9]+([ \t]+[-+.0-9eE]+){18}[ \t]*[\r\n])")


def is_realestate(path: Path) -> bool:
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    with path.open("rb") as file:
        beginning = file.read(2048).replace(b"\0", b"")  # UTF-16 is then refused by name.
    is_cut_early = re.fullmatch("[0-9a-f]{16}", path.stem) and re.fullmatch(rb"(http\S*[\s0-9.]*)?", beginning)
    return bool(is_cut_early or _BEGINNING.match(beginning))


def video_id(path: Path) -> str | None:
    """Return the YouTube id in the first line, after which a downloaded video is usually named."""
    found = re.match(r"\s*http\S*(?:v=|youtu\.be/)([\w-]+)", read_text(path))
    return found[1] if found else None


def read_realestate(path: Path) -> list[PosedFrame]:
    """Return the frames in time order. Each is named by its time in microseconds."""
    rows: dict[int, tuple[np.ndarray, str]] = {}
    text = read_text(path)
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or (not rows and line.lstrip().startswith("http")):
            continue
        place = f"{path}, line {number}"
        row = _numbers(line, place)
        microseconds = round(row[0])
        if microseconds in rows:
            raise UserError(f"{place} repeats the time {microseconds}. Keep one pose for each time.")
        rows[microseconds] = row, place
    if not rows:
        raise UserError(f"{path} has no frames. It may be cut short.")
    _require_whole_last_number(text, path)
    in_order = sorted(rows.items())
    matrices = as_rigid(np.stack([row[7:].reshape(3, 4) for _, (row, _) in in_order]), path)
    frames = []
    for (microseconds, (row, place)), w2c in zip(in_order, matrices, strict=True):
        fx, fy, cx, cy, *distortion = row[1:7].tolist()
        if any(distortion):
            raise UserError(f"{place}: the sixth and seventh numbers are not 0. RealEstate10K has no distortion.")
        lens = Lens((fx, fy), (cx, cy), aspect=fy / (fx or 1)).checked(place)  # Its pixels are square.
        frames.append(PosedFrame(str(microseconds), w2c, lens, microseconds / 1e6))
    return frames


def _require_whole_last_number(text: str, path: Path) -> None:
    """The data set writes every number with nine decimals."""
    *others, last = (len(word.partition(".")[2]) for word in text.split()[-12:])
    if not text[-1].isspace() and len(set(others)) == 1 and last < others[0]:
        raise UserError(f"{path} is cut short in its last number. Get a whole copy.")


def _numbers(line: str, place: str) -> np.ndarray:
    words = line.split()
    if len(words) != COLUMNS:
        raise UserError(f"{place} has {len(words)} of the {COLUMNS} numbers of a frame. It may be cut short.")
    try:
        row = np.array(words, np.float64)
    except ValueError as error:
        raise UserError(f"{place}: {error}.") from error
    if not np.isfinite(row).all():
        raise UserError(f"{place} has a number that is not finite.")
    return row
