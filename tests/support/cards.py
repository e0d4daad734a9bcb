"""Reading an export's model card."""

import re
import warnings
from pathlib import Path


def card_of(folder):
    return Path(folder, "README.md").read_text(encoding="utf-8")


def run_card_program(folder):
    """Run the card's program on its own export, and return the program's variables."""
    (program,) = re.findall(r"^```python\n(.*?)^```$", card_of(folder), re.DOTALL | re.MULTILINE)
    variables = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its zeros may lie outside the range of the training actions.
        exec(program.replace('"MODEL"', repr(str(folder))), variables)
    return variables
