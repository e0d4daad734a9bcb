"""Telling a Hugging Face name from a path."""

import re
from pathlib import Path

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt")


def is_hub_name(name: str | Path) -> bool:
    """Return whether `name` has the form `owner/model`, and is neither a local path nor a likely typo for one."""
    path = Path(name)
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
    return shaped and not path.parent.exists() and path.suffix not in WEIGHT_SUFFIXES
