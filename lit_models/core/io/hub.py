"""Loading Hugging Face models and tokenizers, whose config and vocabulary are stored in litloom's checkpoints.

A checkpoint therefore loads without the Hub, and without the folder that the model was first loaded from.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ..errors import UserError
from .checkpoint_format import KEY
from .pretrained import locate

Files = dict[str, str]
"""The contents of small text files, keyed by `<model name>/<file name>`."""

_STORED: ContextVar[Mapping[str, str]] = ContextVar("stored files")


@contextmanager
def using_stored_files(checkpoint: Mapping[str, Any] | None) -> Iterator[None]:
    """In this context, models are built from the files stored in the checkpoint, without loading any weights."""
    files = {}
    if checkpoint is not None:
        files = checkpoint.get(KEY, {}).get("files", {})
    token = _STORED.set(files)
    try:
        yield
    finally:
        _STORED.reset(token)


@contextmanager
def _loading(name: str, what: str) -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers, safetensors and tokenizers each have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} does not load as {what} ({reason}).") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_model(auto_class: str, name: str, unused: tuple[str, ...] = ()) -> tuple[Any, Files]:
    """Load a model in float32. A missing weight is an error, unless its name starts with a prefix in `unused`."""
    import transformers

    auto = getattr(transformers, auto_class)
    config_key = f"{name}/config.json"
    generation_key = f"{name}/generation_config.json"
    stored = _STORED.get({})
    with _loading(name, f"an {auto_class}"):
        if stored.get(config_key):
            config = transformers.AutoConfig.for_model(**json.loads(stored[config_key]))
            model = auto.from_config(config, dtype=torch.float32)
            files = {config_key: stored[config_key]}
            if stored.get(generation_key):
                model.generation_config = transformers.GenerationConfig.from_dict(json.loads(stored[generation_key]))
                files[generation_key] = stored[generation_key]
            return model.eval(), files
        # On a GPU, transformers would otherwise download kernels and run them, but not in a model built from a config.
        options = {"dtype": torch.float32, "use_kernels": False, "output_loading_info": True}
        model, report = auto.from_pretrained(locate(name, ""), **options)
    missing = sorted(tensor for tensor in report["missing_keys"] if not tensor.startswith(unused))
    if missing:
        raise UserError(f"{name} lacks {missing[0]}, which would stay random, so it is no {auto_class}. Give another.")
    files = {config_key: model.config.to_json_string(use_diff=False)}
    if model.can_generate():
        files[generation_key] = model.generation_config.to_json_string()
    return model, files


def load_tokenizer(name: str) -> tuple[Any, Files]:
    """Load a `tokenizers.Tokenizer` with padding and truncation turned off."""
    from tokenizers import Tokenizer

    key = f"{name}/tokenizer.json"
    with _loading(name, "a tokenizer"):
        text = _STORED.get({}).get(key)
        if text is None:
            from transformers import AutoTokenizer

            folder = locate(name, "", weights=False)
            # Without a model config, `AutoTokenizer` may rebuild the tokenizer as a different class.
            if (folder / "tokenizer.json").exists() and not (folder / "config.json").exists():
                text = Tokenizer.from_file(str(folder / "tokenizer.json")).to_str()
            else:
                text = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
        tokenizer = Tokenizer.from_str(text)
    if tokenizer.get_vocab_size(with_added_tokens=False) < 8:
        raise UserError(f"{name} has no tokenizer's vocabulary. Give a model that has a tokenizer.json.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, {key: text}
