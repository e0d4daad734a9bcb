"""text_cache.npz: every task's embedding, written and read a row at a time, since it can outgrow memory."""

import hashlib
import json
import math
import shutil
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.encoding.text_encoder import was_misread
from .cache import ARRAY_ERRORS, Cache


def tasks_digest(tasks: Mapping[int, str]) -> str:
    return hashlib.sha256(json.dumps(sorted(tasks.items())).encode()).hexdigest()[:32]


class TextCache:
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
                        rows.seek(0 if position else empty.nbytes)
                        shutil.copyfileobj(rows, entry)
            indices = np.array(list(tasks), np.int64)
            others = {"mask": mask[1:], "task_index": indices, "empty_tokens": empty, "empty_mask": mask[0]}
            others["texts"] = np.frombuffer(json.dumps(list(tasks.values())).encode(), np.uint8)
            for name, array in others.items():
                with archive.open(f"{name}.npy", "w") as entry:
                    np.lib.format.write_array(entry, array, allow_pickle=False)
            archive.comment = json.dumps({"digest": tasks_digest(tasks)}).encode()

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, IO[bytes], tuple[int, ...], np.dtype]]:
        """Yield the archive's arrays, a stream of the token embeddings, and the embeddings' shape and dtype."""
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                assert arrays.zip is not None
                with arrays.zip.open("tokens.npy") as rows:
                    np.lib.format.read_magic(rows)
                    shape, by_column, dtype = np.lib.format.read_array_header_1_0(rows)
                    fits = arrays["mask"].shape == shape[:2] and arrays["task_index"].shape == shape[:1]
                    if len(shape) != 3 or by_column or dtype.kind != "f" or not fits:
                        raise ValueError("tokens, mask and task_index do not fit together")
                    yield arrays, rows, shape, dtype
        except UserError:
            raise
        except ARRAY_ERRORS as error:
            raise UserError(
                f"{self.path} is damaged ({error}). Delete it and run `litloom cache --what text`."
            ) from error

    def describe(self) -> dict[str, Any]:
        """Return the `tasks`, the embeddings' `length` and `width`, and the texts' `digest` if we wrote the file."""
        with self._open() as (arrays, _, shape, _):
            record = json.loads(arrays.zip.comment or b"{}")
            return record | {"tasks": arrays["task_index"].tolist(), "length": shape[1], "width": shape[2]}

    def matches_tasks(self, tasks: Mapping[int, str]) -> bool:
        """Return whether the file holds these tasks. In a third-party file only the indices can be checked."""
        found = self.describe()
        return found["tasks"] == list(tasks) and found.get("digest") in (None, tasks_digest(tasks))

    def staleness(self, tasks: Mapping[int, str]) -> str | None:
        """Say why the file does not hold these tasks' true embeddings, or return None if it does."""
        if not self.matches_tasks(tasks):
            return f"The data set's tasks are not those in {self.path}."
        is_of_first_release = "digest" in self.describe() and not self.texts()
        tokenizer = self.cache.header().get("text", {}).get("tokenizer", {}).get("name")
        if is_of_first_release and tokenizer and was_misread(tokenizer, list(tasks.values())):
            return f"{self.path} was made by version 0.1, which turned rare characters into the unknown token."
        return None

    def texts(self) -> dict[int, str]:
        """Return each task's text by its index, or {} if the file stores no texts."""
        with self._open() as (arrays, *_):
            if "texts" not in arrays:
                return {}
            return dict(zip(arrays["task_index"].tolist(), json.loads(arrays["texts"].tobytes()), strict=True))

    def may_be_cut(self) -> bool:
        """Return whether we wrote the file, and a text fills its whole row. Without a limit, every row has padding."""
        with self._open() as (arrays, *_):
            return bool(arrays.zip.comment) and bool(arrays["mask"].all(axis=1).any())

    def read(self, tasks: Collection[int]) -> dict[int | None, np.ndarray]:
        """Return these tasks' unpadded embeddings [n,D], and the empty prompt's under None.

        Every row is checked for non-finite values.
        """
        found: dict[int | None, np.ndarray] = {}
        with self._open() as (arrays, rows, shape, dtype):
            for task, mask in zip(arrays["task_index"].tolist(), arrays["mask"].astype(bool), strict=True):
                tokens = np.frombuffer(rows.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])[mask]
                if not np.isfinite(tokens).all():
                    raise ValueError(f"task {task} has non-finite values")
                if task in tasks:
                    found[task] = tokens
            if "empty_tokens" in arrays:
                found[None] = arrays["empty_tokens"][arrays["empty_mask"]]
        return found
