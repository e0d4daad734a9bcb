"""Recognising the parts of a cache that an earlier version of litloom, or another tool, wrote.

A cache grows an episode at a time, so one folder can hold the files of several versions, which its `format_version`
cannot tell apart. Each is recognised by what it lacks.

A `header` is the content of cache.json, a `record` is an episode's, and a `description` is `TextCache.describe()`.
"""

from collections.abc import Mapping
from typing import Any

READER_VERSION = 3
"""Raise this when an episode may be read differently than before. Earlier caches are then compared by content."""


def is_of_this_reader(record: Mapping[str, Any]) -> bool:
    """Return whether this version would read the same files in the same way, so that their stamp can be trusted."""
    return record.get("reader") == READER_VERSION


def has_fingerprints(record: Mapping[str, Any]) -> bool:
    """Versions 0.1 and 0.2 stored none."""
    return "fingerprints" in record


def has_lone_latents(record: Mapping[str, Any]) -> bool:
    """A `clip` cache has no single-frame latents if it is older than they are, or came from another tool."""
    return "lone_crc32" in record


def is_adopted(record: Mapping[str, Any]) -> bool:
    """Return whether litloom added controls to another tool's latents. The record then covers only the controls."""
    return bool(record.get("adopted"))


def is_encoded_by_litloom(record: Mapping[str, Any]) -> bool:
    """Another tool's latents have no record until they are adopted."""
    return bool(record) and not is_adopted(record)


def has_latent_settings(header: Mapping[str, Any]) -> bool:
    """Another tool does not record how its latents were made."""
    return "latents" in header


def has_text_settings(header: Mapping[str, Any]) -> bool:
    """Another tool does not record how its text was embedded."""
    return "text" in header


def takes_all_episodes(header: Mapping[str, Any]) -> bool:
    """Return whether the cache should gain the source's new episodes. Versions 0.1 and 0.2 did not record that."""
    return bool(header.get("all_episodes"))


def is_text_of_another_tool(description: Mapping[str, Any]) -> bool:
    return "digest" not in description


def is_text_of_version_0_1(description: Mapping[str, Any], texts: Mapping[int, str]) -> bool:
    """That version stored the digest of the tasks, but not their texts."""
    return not is_text_of_another_tool(description) and not texts
