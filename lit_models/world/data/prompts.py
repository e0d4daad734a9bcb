"""A batch's text: its own captions, or the prompt that a world model gets when it is given none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...core.errors import UserError
from ...encoding import clean_text

if TYPE_CHECKING:
    from ..module import WorldModel

RECORDED_TASKS = 5
"""A checkpoint records the texts of at most this many training tasks."""


def embed_captions(model: "WorldModel", captions: Sequence[str]) -> dict[str, Tensor]:
    """The text encoder is loaded only for a caption whose embedding the model's export does not hold."""
    hp = model.options
    encoders = model.encoders
    if isinstance(captions, str):
        captions = [captions]
    stored = encoders.stored_text(captions)
    if stored is None and encoders.text_encoder is None:
        record = encoders.load_text_encoder(model.origin, hp.text_encoder, hp.tokenizer, hp.max_text_tokens)
        model.origin = replace(model.origin, text=record)
    tokens, mask = stored or encoders.encode_text(captions, model.device)
    return {"text": tokens.to(model.device), "text_mask": mask.to(model.device)}


def with_text(model: "WorldModel", batch: Any, is_training: bool = False) -> Any:
    """Return the batch with its captions embedded, if the network needs `text`.

    A batch without captions gets the empty prompt in training and its validation, and otherwise the default prompt.
    """
    is_built = model.normalizer is not None
    if is_built and not model.normalizer.inputs.text_dim:
        return batch
    if not isinstance(batch, Mapping) or batch.get("text") is not None:
        return batch
    if batch.get("caption") is not None:
        return {**batch, **model.embed(batch["caption"])}
    is_fitting = model.stage == "fit" and not model.trainer.state.finished
    if not is_built or is_training or is_fitting:
        return batch
    prompt = default_prompt(model, "the batch a caption, or its cache the tasks with `litloom cache --what text`")
    if not prompt:
        return batch
    return {**batch, **model.embed([prompt] * len(batch["video"]))}


def default_prompt(model: "WorldModel", what_to_give: str = "a prompt") -> str:
    """Return the empty prompt if the model trained with it, or else its only task.

    Raises:
        UserError: If the model trained on several tasks, or on unknown ones. The message asks for `what_to_give`.
    """
    if not model.normalizer.inputs.text_dim or model.options.caption_dropout:
        return ""
    origin = model.origin
    tasks = list(dict.fromkeys(map(clean_text, origin.tasks or model.encoders.tasks)))
    if "" in tasks:
        return ""
    if len(tasks) == 1:
        return tasks[0]
    if not tasks and origin.text is None:
        cache_had_no_text = origin.mode is not None
        if cache_had_no_text or model.world_network.knows_empty_prompt:
            return ""
    examples = "; ".join(repr(task) for task in tasks[:RECORDED_TASKS])
    known = f" Its tasks include: {examples}." if tasks else ""
    raise UserError(
        f"This model always trained with a task's text, and never with the empty prompt. Give {what_to_give}.{known}"
    )
