"""What a checkpoint may say about its environment. A file never chooses a function to call or a module to import."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from ..core.errors import UserError
from .source import FACTORY, REGISTERING_MODULES

_BUILT_IN = (f"{__package__}.beacon:Beacon", f"{__package__}.catch:Catch")
_PLAIN_WORDS = re.compile(r"[\w -]*")
"""Text that cannot be a dotted name, a path or a call."""


def refuse_stored_factory(env: object, remedy: str = "give --data.path {}") -> None:
    """Refuse an environment that a checkpoint names, unless it is a gymnasium id or a class that is already imported.

    Args:
        env: The stored value.
        remedy: How the user can give the environment, with a field for its name.
    """
    if env is None:
        return
    if not isinstance(env, str):
        raise UserError("The checkpoint's environment is not a name. Use another copy.")
    if ":" not in env or env in _BUILT_IN:
        return
    module, _, name = env.partition(":")
    if FACTORY.fullmatch(env):
        if _is_imported_environment(module, name):
            return
        effect = f"{env} called"
    else:
        if module in sys.modules or module in REGISTERING_MODULES.values():
            return
        effect = f"{module} imported"
    raise UserError(
        f"The checkpoint would have {effect} to make its environment. A file is not trusted with that: "
        f"if you trust it, {remedy.format(env)}."
    )


def refuse_stored_kwargs(kwargs: Mapping[str, Any] | None, remedy: str) -> None:
    """Refuse stored arguments that may name code or a file, which some environments import or unpickle."""
    if kwargs is None:
        return
    if not isinstance(kwargs, Mapping):
        raise UserError("The checkpoint's env_kwargs are not a dictionary. Use another copy.")
    for key, value in kwargs.items():
        if not _is_plain(value):
            raise UserError(
                f"The checkpoint would give its environment {key}={value!r}, which may name code or a file. "
                f"A file is not trusted with that: if you trust it, {remedy}."
            )


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, [*value.keys(), *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return _PLAIN_WORDS.fullmatch(value) is not None
    return value is None or isinstance(value, int | float)


def _is_imported_environment(module: str, name: str) -> bool:
    import gymnasium

    found: Any = sys.modules.get(module)
    for part in name.split("."):
        # `getattr` would make a lazy module import the part.
        found = getattr(found, "__dict__", {}).get(part)
    return isinstance(found, type) and issubclass(found, gymnasium.Env)
