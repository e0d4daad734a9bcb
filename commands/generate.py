"""Continue a prompt with a memory language model, optionally after reading documents into its memory."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..callbacks.progress import ProgressMeter
from ..datamodules.formats.text_files import RECORD_SUFFIXES
from ..datamodules.memory_lm.corpus import corpus_files, encoded, records
from ..lit_models import KNNLM, FrozenLM, MemoryLM
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.io.atomic import scratch_file
from ..lit_models.core.io.checkpoint import KEY, is_litloom_checkpoint, read_checkpoint
from ..lit_models.core.io.hub_names import is_hub_name
from ..lit_models.core.io.pretrained import file_stamp
from ..lit_models.memory_lm.common.documents import Document
from ..lit_models.memory_lm.common.memory_files import memory_path
from ..lit_models.memory_lm.common.protocols import CitesSources, RemembersText
from ..lit_models.memory_lm.knn.citations import Citation
from .calling import command
from .flag_values import device_flag, optional_path

MAX_SLOTS = 2**24
NO_SOURCES = "This draws on no remembered passage. Quote eight or more of the text's words."
DIRECTION_OVERRIDES = "\u202d\u202e"


@dataclass(frozen=True)
class Continuation:
    """What `generate` returns.

    Attributes:
        text: The generated text, without the prompt. It is empty if there was no prompt.
        sources: The passages that support it, if they were asked for.
    """

    text: str
    sources: list[Citation]


@command
def generate(
    *,
    ckpt: str | Path,
    prompt: str | None = None,
    remember: Sequence[str | Path] = (),
    memory: str | Path | None = None,
    save_memory: str | Path | None = None,
    slots: int | None = None,
    mixture: float | None = None,
    max_new_tokens: int = 40,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    sources: bool = False,
) -> Continuation:
    """Continue a prompt with a memory language model, optionally after reading documents.

    Args:
        ckpt: A MemoryLM or KNNLM checkpoint or export, or a Hugging Face model's name or folder, which needs no
            training.
        prompt: The text to continue. Only the continuation is printed.
        remember: Documents to read first.
        memory: A saved memory to start from, or this model's checkpoint for its training memory. Default: empty.
        save_memory: Write the memory to this file, after reading.
        slots: The most tokens that the memory may hold; more are refused. Default: the model's limit.
        mixture: A fixed interpolation weight for the memory's prediction. Default: the model's.
        max_new_tokens: The maximum number of tokens to generate.
        temperature: The sampling temperature; 0 is greedy.
        top_k: Sample only from this many of the most likely tokens. Default: all.
        seed: The random seed for sampling.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
        sources: Also give the retrieved passages that support the continuation.
    """
    memory = optional_path(memory)
    device = device_flag(device)
    if prompt is None and save_memory is None:
        raise UserError("There is nothing to do. Give a --prompt, or --save-memory to keep what is read.")
    require_at_least(1, **{"--slots": slots, "--max-new-tokens": max_new_tokens, "--top-k": top_k})
    require_at_least(0, **{"--temperature": temperature})
    is_valid_mixture = mixture is None or 0 <= mixture < 1
    has_too_many_slots = slots is not None and slots > MAX_SLOTS
    if not is_valid_mixture or has_too_many_slots:
        raise UserError(f"--mixture must be at least 0 and below 1, and --slots at most {MAX_SLOTS:,}.")
    if sources and prompt is None:
        raise UserError("--sources explains a continuation. Give a --prompt too.")
    if top_k and not temperature:
        raise UserError("--top-k is for sampling. Give a --temperature above 0 too.")

    out = None
    stamp = None
    if save_memory is not None:
        out = _output_file(Path(save_memory), memory)
        stamp = file_stamp(out)
    files = []
    for path in map(Path, remember):
        for file in corpus_files(path):
            files.append((file, _name(file, path)))

    model = _open_model(str(ckpt), slots, mixture, sources).to(device)
    if prompt is not None:
        model.tokenizer.checked(prompt, "prompt", 1, model.vocab_size)
    if memory is not None:
        model.load_memory(memory)
    _remember(model, files)
    if out is not None:
        if file_stamp(out) != stamp:
            raise UserError(f"Another process wrote {out} meanwhile, so it is left as it is. Run the command again.")
        model.save_memory(out)

    if prompt is None:
        return Continuation("", [])
    if not sources:
        text = model.generate(prompt, max_new_tokens, temperature, top_k, seed)
        print(text)
        return Continuation(text, [])
    text, citations = model.generate_with_sources(prompt, max_new_tokens, temperature, top_k, seed)
    print(text, end="\n\n")
    for citation in citations:
        print(_cited(citation))
    if not citations:
        print(NO_SOURCES)
    return Continuation(text, citations)


def _output_file(path: Path, memory: Path | None) -> Path:
    """Return the file to save the memory to. Check it now, before the slow reading."""
    out = memory_path(path)
    if out.exists():
        adds_to_it = memory is not None and memory.exists() and out.samefile(memory)
        if not adds_to_it:
            raise UserError(
                f"{path} exists. To add to that memory give it as --memory too, or else choose another name."
            )
    with scratch_file(out.parent):
        return out


def _name(file: Path, given: Path) -> Path:
    """Name a file for citations. Of an absolute path only the last part is kept, since a memory may be shared."""
    if not given.is_absolute():
        return file
    if given == Path.home():
        return file.relative_to(given)
    return file.relative_to(given.parent)


def _open_model(ckpt: str, slots: int | None, mixture: float | None, sources: bool) -> Any:
    path = Path(ckpt).expanduser()
    if not (path.exists() or path.suffix or is_hub_name(ckpt)):
        raise UserError(f"{path} does not exist. Give a checkpoint, or a whole Hugging Face name such as owner/model.")
    is_like_hugging_face = is_hub_name(ckpt) or (path / "config.json").is_file()
    if is_litloom_checkpoint(path) or not is_like_hugging_face:
        model = _load_checkpoint(ckpt)
    else:
        model = KNNLM(FrozenLM(ckpt)).eval()
    if sources and not isinstance(model, CitesSources):
        raise UserError(
            f"--sources needs a memory that keeps its text, and that of {ckpt} merges and drops entries. "
            "Give a checkpoint of memory_lm/book, or a Hugging Face model such as distilbert/distilgpt2."
        )
    model.configure_memory(slots, mixture)
    return model


def _load_checkpoint(path: str) -> KNNLM | MemoryLM:
    checkpoint = read_checkpoint(path)
    if checkpoint.get(KEY, {}).get("pipeline") == KNNLM.pipeline:
        return KNNLM.from_content(checkpoint, path)
    return MemoryLM.from_content(checkpoint, path)


def _documents(model: RemembersText, file: Path, name: Path) -> Iterator[Document]:
    file_id = hashlib.blake2b(os.fsencode(file.resolve()), digest_size=8).hexdigest()
    has_lines = file.suffix.lower() not in RECORD_SUFFIXES
    for record in records(file, model.vocab_size):
        place = f"{name}{record.place.removeprefix(str(file))}"
        if record.text is None:
            yield Document(record.ids, None, place, has_lines, file_id)
            continue
        parts: list[str] = []
        tokens: list[int] = []
        text = _copying(record.text, parts)
        for piece in encoded(text, record.place, model.tokenizer, model.vocab_size, True):
            tokens += piece
            model.require_capacity(len(tokens) - 1)
        yield Document(tokens, "".join(parts), place, has_lines, file_id)


def _copying(parts: Iterable[str], copies: list[str]) -> Iterator[str]:
    for part in parts:
        copies.append(part)
        yield part


def _remember(model: RemembersText, files: list[tuple[Path, Path]]) -> None:
    found = []
    digests = set()
    total = 0
    for file, name in files:
        for document in _documents(model, file, name):
            found.append(document)
            if document.digest not in digests:
                digests.add(document.digest)
                total += len(document.tokens) - 1
                model.require_capacity(total)
    usable = [document for document in found if len(document.tokens) >= 2]
    if len(usable) < len(found):
        warn(f"Left out {len(found) - len(usable)} document(s) that have fewer than two tokens.")
    if not usable:
        return
    new = model.make_room(usable)
    if new:
        new_tokens = sum(len(document.tokens) - 1 for document in new)
        with ProgressMeter("remember", "tokens", new_tokens) as meter:
            model.read_documents(new, meter.advance)


def _cited(source: Citation) -> str:
    """Format a source passage as one line, escaping control characters so that they do not reach the terminal."""
    if source.line is None:
        place = source.name
    else:
        place = f"{source.name}, line {source.line}"
    text = f"{place} ({source.votes:.1f} tokens): {source.text}".replace("\n", " ")
    return "".join(_escaped(letter) for letter in text)


def _escaped(letter: str) -> str:
    if not _is_control(letter):
        return letter
    return letter.encode("unicode_escape").decode("ascii")


def _is_control(letter: str) -> bool:
    """Joiners and wide spaces are not, although `str.isprintable` rejects them: many scripts are written with them."""
    if letter == "\t":
        return False
    return unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or letter in DIRECTION_OVERRIDES
