"""Continue a prompt with a memory language model, optionally after reading documents into its memory."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..callbacks.progress import ProgressMeter
from ..datamodules.formats.text_files import RECORD_SUFFIXES, iter_records
from ..datamodules.memory_lm.corpus import corpus_files, documents
from ..lit_models import KNNLM, FrozenLM, MemoryLM
from ..lit_models.core.atomic import scratch_file
from ..lit_models.core.checkpoint import is_litloom_checkpoint
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.pretrained import is_hub_name
from ..lit_models.memory_lm.memory_files import memory_path
from ..lit_models.memory_lm.sources import Source
from .flag_values import device_flag

MAX_SLOTS = 2**24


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
    out = flags.save_memory
    if out is not None and out.exists() and not (flags.memory and out.samefile(flags.memory) and out.suffix != ".ckpt"):
        raise UserError(f"{out} exists. To add to that memory give it as --memory too, or else choose another name.")
    if out is not None:
        with scratch_file(memory_path(out).parent):  # Check that the folder is writable before the slow reading.
            pass
    files = [file for path in flags.remember for file in corpus_files(path)]
    model = _open_model(flags).to(flags.device)
    if flags.prompt is not None:
        model.tokenizer.checked(flags.prompt, "prompt", 1, model.network.vocab_size)
    if flags.memory is not None:
        model.load_memory(flags.memory)
    _remember(model, files)
    if out is not None:
        model.save_memory(out)
    request = flags.prompt, flags.max_new_tokens, flags.temperature, flags.top_k, flags.seed
    if flags.sources:
        text, sources = model.generate_with_sources(*request)
        print(
            text,
            "",
            *(
                map(_cited, sources)
                if sources
                else ["This draws on no remembered passage. Quote eight or more of the text's words."]
            ),
            sep="\n",
        )
    elif flags.prompt is not None:
        print(model.generate(*request))


def _open_model(flags: Namespace) -> Any:
    path = Path(flags.ckpt).expanduser()
    if not (path.exists() or path.suffix or is_hub_name(flags.ckpt)):
        raise UserError(f"{path} does not exist. Give a checkpoint, or a whole Hugging Face name such as owner/model.")
    ours = is_litloom_checkpoint(path) or not (is_hub_name(flags.ckpt) or (path / "config.json").is_file())
    model: Any = MemoryLM.from_pretrained(flags.ckpt) if ours else KNNLM(FrozenLM(flags.ckpt)).eval()
    if isinstance(model, KNNLM):
        model.options.max_tokens = flags.slots or model.options.max_tokens
        model.options.mixture = model.options.mixture if flags.mixture is None else flags.mixture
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


def _documents(model: Any, files: list[Path]) -> Iterator[tuple[list[int], str, bool]]:
    """Yield each document's tokens, its name and whether it is a whole file.

    Raise as soon as a datastore would overflow.
    """
    total = 0
    for file in files:
        whole = file.suffix.lower() not in RECORD_SUFFIXES
        names = [str(file)] if whole else (place for place, _ in iter_records(file))
        for (pieces, _), name in zip(documents(file, model.tokenizer, model.network.vocab_size), names, strict=True):
            tokens: list[int] = []
            for piece in pieces:
                tokens += piece
                if isinstance(model, KNNLM):
                    model.empty_datastore().require_room(total + len(tokens))
            if isinstance(model, KNNLM) and model.memory.holds(name, tokens):
                warn(f"{name} is in the memory already, and is not read again.")
                continue
            total += len(tokens)
            yield tokens, name, whole


def _remember(model: Any, files: list[Path]) -> None:
    found = list(_documents(model, files))
    if short := sum(len(tokens) < 2 for tokens, *_ in found):
        warn(f"Left out {short} document(s) that have fewer than two tokens.")
    if not (found := [document for document in found if len(document[0]) >= 2]):
        return
    if isinstance(model, KNNLM):
        model.memory.require_room(sum(len(tokens) for tokens, *_ in found))
    with ProgressMeter("remember", "tokens", sum(len(tokens) - 1 for tokens, *_ in found)) as meter:
        if isinstance(model, KNNLM):
            for tokens, name, whole in found:
                model.remember(tokens, names=[name], number_lines=whole, progress=meter.advance)
        else:
            model.remember(*(tokens for tokens, *_ in found), progress=meter.advance)


def _cited(source: Source) -> str:
    """Format a source passage, escaping control characters so that they do not reach the terminal."""
    place = source.name if source.line is None else f"{source.name}, line {source.line}"
    text = f"{place} ({source.votes:.1f} tokens): {source.text}"
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
