"""Writing a command that users can paste into their shell."""

import re
import shlex
import sys


def quote(word: object) -> str:
    """Quote one argument for a POSIX shell, or on Windows for PowerShell and, where one form suits both, cmd."""
    text = str(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w\\/:.=+-]+", text):
        return text
    if re.search(r'[$`"\u201c-\u201e]|\\$', text):  # These are special inside double quotes.
        escaped = re.sub(r"['\u2018-\u201b]", r"\g<0>\g<0>", text)
        return f"'{escaped}'"
    return f'"{text}"'


def command_line(*words: object) -> str:
    return " ".join(map(quote, words))
