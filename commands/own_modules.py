"""Finding the user's own modules in the working folder, which a console script does not have on its path."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

_TOP_LEVEL_NAME = re.compile(r"(?<![\w./-])([A-Za-z_]\w*)[.:][A-Za-z_]")


def find_in_working_folder(text: str) -> None:
    """Make `myenv:make` or `mine.Model` importable. `text` must come from the user, and never from a checkpoint."""
    for name in _TOP_LEVEL_NAME.findall(text):
        is_here = Path(f"{name}.py").is_file() or any(Path(name).glob("*.py"))
        if is_here and name not in sys.modules and find_spec(name) is None:
            sys.path.append(str(Path.cwd()))
