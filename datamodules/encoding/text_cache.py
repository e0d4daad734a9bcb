"""text_cache.npz: every task's embedding, written and read a row at a time, since it can outgrow memory."""

import hashlib
import json
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.encoding.text_encoder import was_misread
from .cache import ARRAY_ERRORS, Cache
from .versions import is_text_of_another_tool, is_text_of_version_0_1


def tasks_digest(tasks: Mapping[int, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(tasks.items())).encode()).hexdigest()[:32]


class _OpenFile(NamedTuple):
    """The archive's arrays, and a stream of the token embeddings, which have this shape [N,L,D] and dtype."""

    arrays: Any
    tokens: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype


class TextCache:
    """The text embeddings of one cache."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.path = cache.root / "text_cache.npz"

    def write(self, tasks: Mapping[int, str], spools: Sequence[Path], mask: np.ndarray, width: int) -> None:
        """Concatenate `spools`, files of raw float16 rows. As in `mask`, the empty prompt precedes the tasks."""
        length = mask.shape[1]
        with (
            atomic_write(self.path) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            empty = np.fromfile(spools[0], "<f2", length * width).reshape(length, width)
            with archive.open("tokens.npy", "w", force_zip64=True) as entry:
                header = {"descr": "<f2", "fortran_order": False, "shape": (len(tasks), length, width)}
                np.lib.format.write_array_header_1_0(entry, header)
                for position, spool in enumerate(spools):
                    with spool.open("rb") as rows:
                        if position == 0:
                            rows.seek(empty.nbytes)
                        shutil.copyfileobj(rows, entry)
            texts = json.dumps(list(tasks.values())).encode()
            others = {
                "mask": mask[1:],
                "task_index": np.array(list(tasks), np.int64),
                "empty_tokens": empty,
                "empty_mask": mask[0],
                "texts": np.frombuffer(texts, np.uint8),
            }
            for name, array in others.items():
                with archive.open(f"{name}.npy", "w") as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
            archive.comment = json.dumps({"digest": tasks_digest(tasks)}).encode()

    @contextmanager
    def _open(self) -> Iterator[_OpenFile]:
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                assert arrays.zip is not None
                with arrays.zip.open("tokens.npy") as rows:
                    np.lib.format.read_magic(rows)
                    shape, by_column, dtype = np.lib.format.read_array_header_1_0(rows)
                    fits = arrays["mask"].shape == shape[:2] and arrays["task_index"].shape == shape[:1]
                    if len(shape) != 3 or by_column or dtype.kind != "f" or not fits:
                        raise ValueError("tokens, mask and task_index do not fit together")
                    yield _OpenFile(arrays, rows, shape, dtype)
        except UserError:
            raise
        except ARRAY_ERRORS as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it and run `litloom cache --what text`."
            ) from error

    def describe(self) -> dict[str, Any]:
        """Return the `tasks`, the embeddings' `length` and `width`, and the texts' `digest` if we wrote the file."""
        with self._open() as file:
            description = json.loads(file.arrays.zip.comment or b"{}")
            _, length, width = file.shape
            description.update(tasks=file.arrays["task_index"].tolist(), length=length, width=width)
            return description

    def matches_tasks(self, tasks: Mapping[int, str]) -> bool:
        """Return whether the file holds these tasks. In a third-party file only the indices can be checked."""
        description = self.describe()
        if description["tasks"] != list(tasks):
            return False
        return is_text_of_another_tool(description) or description["digest"] == tasks_digest(tasks)

    def staleness(self, tasks: Mapping[int, str]) -> str | None:
        """Say why the file does not hold these tasks' true embeddings, or return None if it does."""
        if not self.matches_tasks(tasks):
            return f"The data set's tasks are not those in {self.path}."
        if not is_text_of_version_0_1(self.describe(), self.texts()):
            return None
        settings = self.cache.header().get("text", {})
        tokenizer = settings.get("tokenizer", {}).get("name")
        if tokenizer and was_misread(tokenizer, list(tasks.values())):
            return f"{self.path} was made by version 0.1, which turned rare characters into the unknown token."
        return None

    def texts(self) -> dict[int, str]:
        """Return each task's text by its index, or {} if the file stores no texts."""
        with self._open() as file:
            if "texts" not in file.arrays:
                return {}
            indices = file.arrays["task_index"].tolist()
            texts = json.loads(file.arrays["texts"].tobytes())
            return dict(zip(indices, texts, strict=True))

    def may_be_cut(self) -> bool:
        """Return whether we wrote the file, and a text fills its whole row. Without a limit, every row has padding."""
        if is_text_of_another_tool(self.describe()):
            return False
        with self._open() as file:
            fills_its_row = file.arrays["mask"].all(axis=1)
            return bool(fills_its_row.any())

    def read(self, tasks: Collection[int]) -> dict[int | None, np.ndarray]:
        """Return these tasks' unpadded embeddings [n,D], and the empty prompt's under None.

        Every row is checked for non-finite values.
        """
        found: dict[int | None, np.ndarray] = {}
        with self._open() as file:
            arrays = file.arrays
            _, length, width = file.shape
            row_bytes = length * width * file.dtype.itemsize
            for task, mask in zip(arrays["task_index"].tolist(), arrays["mask"].astype(bool), strict=True):
                padded = np.frombuffer(file.tokens.read(row_bytes), file.dtype).reshape(length, width)
                tokens = padded[mask]
                if not np.isfinite(tokens).all():
                    raise ValueError(f"task {task} has non-finite values")
                if task in tasks:
                    found[task] = tokens
            if "empty_tokens" in arrays:
                found[None] = arrays["empty_tokens"][arrays["empty_mask"]]
        return found
