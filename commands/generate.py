"""Continue a prompt with a memory language model, optionally after reading documents into its memory."""

import hashlib
import os
import unicodedata
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.progress import ProgressMeter
from ..datamodules.formats.text_files import RECORD_SUFFIXES
from ..datamodules.memory_lm.corpus import corpus_files, encoded, records
from ..lit_models import KNNLM, FrozenLM, MemoryLM
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.io.atomic import scratch_file
from ..lit_models.core.io.checkpoint import is_litloom_checkpoint
from ..lit_models.core.io.pretrained import file_stamp, is_hub_name
from ..lit_models.memory_lm.common.documents import Document
from ..lit_models.memory_lm.common.memory_files import memory_path
from ..lit_models.memory_lm.knn.citations import Citation
from .flag_values import device_flag

MAX_SLOTS = 2**24
NO_SOURCES = "This draws on no remembered passage. Quote eight or more of the text's words."
DIRECTION_OVERRIDES = "\u202d\u202e"


def run(flags: Namespace) -> None:
    flags.device = device_flag(flags.device)
    if flags.prompt is None and flags.save_memory is None:
        raise UserError("There is nothing to do. Give a --prompt, or --save-memory to keep what is read.")
    require_at_least(1, **{"--slots": flags.slots, "--max-new-tokens": flags.max_new_tokens, "--top-k": flags.top_k})
    require_at_least(0, **{"--temperature": flags.temperature})
    if not 0 <= (flags.mixture or 0) < 1 or (flags.slots or 0) > MAX_SLOTS:
        raise UserError(f"--mixture must be at least 0 and below 1, and --slots at most {MAX_SLOTS:,}.")
    if flags.sources and flags.prompt is None:
        raise UserError("--sources explains a continuation. Give a --prompt too.")
    if flags.top_k and not flags.temperature:
        raise UserError("--top-k is for sampling. Give a --temperature above 0 too.")
    out = None if flags.save_memory is None else _output_file(flags.save_memory, flags.memory)
    stamp = None if out is None else file_stamp(out)
    files = [(file, _name(file, path)) for path in flags.remember for file in corpus_files(path)]
    model = _open_model(flags).to(flags.device)
    if flags.prompt is not None:
        model.tokenizer.checked(flags.prompt, "prompt", 1, model.network.vocab_size)
    if flags.memory is not None:
        model.load_memory(flags.memory)
    _remember(model, files)
    if out is not None:
        if file_stamp(out) != stamp:
            raise UserError(f"Another process wrote {out} meanwhile, so it is left as it is. Run the command again.")
        model.save_memory(out)
    request = flags.prompt, flags.max_new_tokens, flags.temperature, flags.top_k, flags.seed
    if flags.sources:
        text, sources = model.generate_with_sources(*request)
        print(text, end="\n\n")
        print("\n".join(map(_cited, sources)) or NO_SOURCES)
    elif flags.prompt is not None:
        print(model.generate(*request))


def _output_file(path: Path, memory: Path | None) -> Path:
    """Return the file to save the memory to. Check it now, before the slow reading."""
    out = memory_path(path)
    if out.exists() and not (memory is not None and memory.exists() and out.samefile(memory)):
        raise UserError(f"{path} exists. To add to that memory give it as --memory too, or else choose another name.")
    with scratch_file(out.parent):
        return out


def _name(file: Path, given: Path) -> Path:
    """Name a file for citations. Of an absolute path only the last part is kept, since a memory may be shared."""
    if not given.is_absolute():
        return file
    return file.relative_to(given if given == Path.home() else given.parent)


def _open_model(flags: Namespace) -> Any:
    path = Path(flags.ckpt).expanduser()
    if not (path.exists() or path.suffix or is_hub_name(flags.ckpt)):
        raise UserError(f"{path} does not exist. Give a checkpoint, or a whole Hugging Face name such as owner/model.")
    ours = is_litloom_checkpoint(path) or not (is_hub_name(flags.ckpt) or (path / "config.json").is_file())
    model: Any = MemoryLM.from_pretrained(flags.ckpt) if ours else KNNLM(FrozenLM(flags.ckpt)).eval()
    if isinstance(model, KNNLM):
        model.options.max_tokens = flags.slots or model.options.max_tokens
        if flags.mixture is not None:
            model.options.mixture = flags.mixture
        return model
    if flags.sources:
        raise UserError(
            f"--sources needs a memory that keeps its text, and that of {flags.ckpt} merges and drops entries. "
            "Give a checkpoint of memory_lm/book, or a Hugging Face model such as distilbert/distilgpt2."
        )
    model.options.reading_slots = flags.slots or model.options.reading_slots
    if flags.mixture is not None:
        model.network.configure(replace(model.network.settings, mixture=flags.mixture, adaptive=False))
    return model


def _require_room(model: Any, count: int) -> None:
    """Refuse a number of tokens that even an empty memory could not hold, before the rest of the text is loaded."""
    if isinstance(model, KNNLM):
        memory = model.empty_datastore()
    else:
        memory = model.reader
    memory.require_room(count)


def _documents(model: Any, file: Path, name: Path) -> Iterator[Document]:
    file_id = hashlib.blake2b(os.fsencode(file.resolve()), digest_size=8).hexdigest()
    has_lines = file.suffix.lower() not in RECORD_SUFFIXES
    for record in records(file, model.network.vocab_size):
        place = f"{name}{record.place.removeprefix(str(file))}"
        if record.text is None:
            yield Document(record.ids, None, place, has_lines, file_id)
            continue
        parts: list[str] = []
        tokens: list[int] = []
        for piece in encoded(
            _copying(record.text, parts), record.place, model.tokenizer, model.network.vocab_size, True
        ):
            tokens += piece
            _require_room(model, len(tokens) - 1)
        yield Document(tokens, "".join(parts), place, has_lines, file_id)


def _copying(parts: Iterable[str], copies: list[str]) -> Iterator[str]:
    for part in parts:
        copies.append(part)
        yield part


def _remember(model: Any, files: list[tuple[Path, Path]]) -> None:
    found = []
    digests = set()
    total = 0
    for file, name in files:
        for document in _documents(model, file, name):
            found.append(document)
            if document.digest not in digests:
                digests.add(document.digest)
                total += len(document.tokens) - 1
                _require_room(model, total)
    usable = [document for document in found if len(document.tokens) >= 2]
    if len(usable) < len(found):
        warn(f"Left out {len(found) - len(usable)} document(s) that have fewer than two tokens.")
    new = model.make_room(usable) if usable else []
    if new:
        with ProgressMeter("remember", "tokens", sum(len(document.tokens) - 1 for document in new)) as meter:
            model.read_documents(new, meter.advance)


def _cited(source: Citation) -> str:
    """Format a source passage as one line, escaping control characters so that they do not reach the terminal."""
    if source.line is None:
        place = source.name
    else:
        place = f"{source.name}, line {source.line}"
    text = f"{place} ({source.votes:.1f} tokens): {source.text}".replace("\n", " ")
    return "".join(repr(letter)[1:-1] if _is_control(letter) else letter for letter in text)


def _is_control(letter: str) -> bool:
    """Joiners and wide spaces are not, although `str.isprintable` rejects them: many scripts are written with them."""
    if letter == "\t":
        return False
    return unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or letter in DIRECTION_OVERRIDES
