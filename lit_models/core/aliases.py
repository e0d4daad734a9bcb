"""Aliases that keep a renamed method's old name working, for callers and for subclasses that override it."""

from collections.abc import Mapping


def link_names(cls: type, renamed: Mapping[str, str]) -> None:
    """Bind each pair of old and new names to one method: whichever of the two comes first in the MRO of `cls`.

    A subclass can therefore override either name, and call the base method through `super()` under either name.
    """
    for names in renamed.items():
        method = next(vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base))
        for name in names:
            if name not in vars(cls) and getattr(cls, name, None) is not method:
                setattr(cls, name, method)
