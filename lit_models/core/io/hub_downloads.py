"""Downloading a data set or an export from the Hugging Face Hub into huggingface_hub's cache."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from ..errors import UserError
from .checkpoint import SIDECAR, read_model_config
from .checkpoint_format import KEY
from .hub_names import is_hub_name

DOWNLOAD_THREADS = 8
RepoType = Literal["model", "dataset"]
_PREFIXES = {"model": "hf://", "dataset": "hf://datasets/"}
"""The Hub's own way to write a name. It is needed where the working folder has a folder with the owner's name."""


def repository_named(name: str | Path, repo_type: RepoType) -> str | None:
    """Return the `owner/name` of the repository that `name` stands for, or None if it is a path."""
    if not isinstance(name, str):
        return None
    if name.startswith("hf://"):
        return name.removeprefix(_PREFIXES[repo_type]).removeprefix("hf://")
    if is_hub_name(name):
        return name
    return None


@contextmanager
def progress_bars(shown: bool) -> Iterator[None]:
    """Hide huggingface_hub's progress bars, unless they are wanted and the output is a terminal."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if (shown and sys.stderr.isatty()) or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


class HubRepository:
    """One commit of a repository, so that files which are downloaded in several calls belong together."""

    def __init__(self, name: str, repo_type: RepoType) -> None:
        self.name = name
        self.repo_type = repo_type
        self._commit: str | None = None

    def download(self, patterns: list[str] | None = None, ignored: list[str] | None = None) -> Path:
        """Download the files that match, by default all, and return the folder. Those in the cache are kept."""
        from huggingface_hub import snapshot_download

        with self._reporting_errors(), progress_bars(shown=True):
            folder = snapshot_download(
                self.name,
                repo_type=self.repo_type,
                revision=self._commit,
                allow_patterns=patterns,
                ignore_patterns=ignored,
            )
        self._commit = Path(folder).name
        return Path(folder)

    def download_files(self, names: Sequence[str]) -> None:
        """Download those of these files that the repository has. As patterns, many would take quadratic time."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        def download(name: str) -> None:
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(self.name, name, repo_type=self.repo_type, revision=self._commit)

        with self._reporting_errors(), progress_bars(shown=True), ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
            list(threads.map(download, names))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Which errors there are depends on the client's version and its HTTP library.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.name} does not exist on the disk, and did not download from Hugging Face ({reason}). For a "
                "private repository, run `hf auth login` first."
            ) from error


def local_export(name: str | Path) -> str | Path:
    """Return a path as it is, or download the export that a Hub name stands for and return its folder."""
    repository_name = repository_named(name, "model")
    if repository_name is None:
        return name
    repository = HubRepository(repository_name, "model")
    folder = repository.download(["config.json", SIDECAR])
    has_our_config = (folder / "config.json").is_file() and KEY in read_model_config(folder)
    if not has_our_config and not (folder / SIDECAR).is_file():
        raise UserError(f"{repository_name} on Hugging Face was not written by `litloom export`. Give an export.")
    return repository.download(["*.json", "*.safetensors", "*.mp4"])
