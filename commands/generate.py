"""Continue a prompt with a memory language model, after it has read any documents."""

from dataclasses import replace
from pathlib import Path

from ..callbacks.progress import Meter
from ..datamodules.corpus import corpus_files, documents
from ..lit_models import MemoryLM
from ..lit_models.core.errors import UserError, require_at_least, warn
from .reporting import Parser

MAX_SLOTS = 2**24


def parser() -> Parser:
    flags = Parser("generate", __doc__)
    add = flags.add_argument
    add("--ckpt", "--ckpt_path", required=True, help="a memory_lm checkpoint or export")
    add("--prompt", help="the text to continue; what follows it is printed")
    add("--remember", nargs="+", action="extend", type=Path, default=[], metavar="FILE", help="documents to read first")
    add(
        "--memory", type=Path, help="start from a saved memory, or from the checkpoint's training bank (default: empty)"
    )
    add("--save-memory", type=Path, help="write the memory to this file, after reading")
    add("--slots", type=int, help="the memory's size, an entry for each token read (default: the model's)")
    add("--mixture", type=float, help="a fixed share of each token for the memory, in place of the learned one")
    add("--max-new-tokens", type=int, default=40, help="(40)")
    add("--temperature", type=float, default=0.0, help="0 takes the likeliest token (0)")
    add("--top-k", type=int, help="sample among this many tokens only")
    add("--seed", type=int, default=0, help="(0)")
    flags.add_device()
    return flags


def run(command: str, args: list[str]) -> None:
    flags = parser().parse_args(args)
    if flags.prompt is None and flags.save_memory is None:
        raise UserError("There is nothing to do. Give a --prompt, or --save-memory to keep what is read.")
    require_at_least(1, **{"--slots": flags.slots, "--max-new-tokens": flags.max_new_tokens, "--top-k": flags.top_k})
    require_at_least(0, **{"--temperature": flags.temperature})
    if not 0 <= (flags.mixture or 0) < 1 or (flags.slots or 0) > MAX_SLOTS:
        raise UserError(f"--mixture must be at least 0 and below 1, and --slots at most {MAX_SLOTS:,}.")
    if flags.top_k and not flags.temperature:
        raise UserError("--top-k is for sampling. Give a --temperature above 0 too.")
    out = flags.save_memory
    if out is not None and out.exists() and not (flags.memory and out.samefile(flags.memory) and out.suffix != ".ckpt"):
        raise UserError(f"{out} exists. To add to that memory give it as --memory too, or else choose another name.")
    files = [file for path in flags.remember for file in corpus_files(path)]
    model = MemoryLM.from_pretrained(flags.ckpt).to(flags.device)
    model.options.reading_slots = flags.slots or model.options.reading_slots
    if flags.mixture is not None:
        model.network.configure(replace(model.network.settings, mixture=flags.mixture, adaptive=False))
    if flags.memory is not None:
        model.load_memory(flags.memory)
    found = (one for file in files for one in documents(file, model.tokenizer, model.network.vocab_size))
    texts = [[token for piece in pieces for token in piece] for pieces, _ in found]
    if short := sum(len(tokens) < 2 for tokens in texts):
        warn(f"Left out {short} document(s) that have fewer than two tokens.")
    if texts := [tokens for tokens in texts if len(tokens) >= 2]:
        with Meter("remember", "tokens", sum(len(tokens) - 1 for tokens in texts)) as meter:
            model.remember(*texts, progress=meter.advance)
    if out is not None:
        model.save_memory(out)
    if flags.prompt is not None:
        print(model.generate(flags.prompt, flags.max_new_tokens, flags.temperature, flags.top_k, flags.seed))
