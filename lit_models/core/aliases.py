"""Keeping a renamed method's earlier name, both for callers and for subclasses that override it."""

from collections.abc import Mapping


def link_names(cls: type, renamed: Mapping[str, str]) -> None:
    """Make each earlier name and its new one the same method: whichever of the two is defined nearest to `cls`.

    A subclass may therefore override either, and reach its base's method through `super()` under either.
    """
    for names in renamed.items():
        method = next(vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base))
        for name in names:
            if getattr(cls, name, None) is not method:
                setattr(cls, name, method)
