"""The prompt that a world model gets when it is given none."""

from typing import TYPE_CHECKING

from ...core.errors import UserError
from ...encoding import clean_text
from ..networks.transformer.network import WorldTransformer

if TYPE_CHECKING:
    from ..module import WorldModel

RECORDED_TASKS = 5
"""A checkpoint records the texts of at most this many training tasks."""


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
        is_wan = isinstance(model.network, WorldTransformer) and bool(model.network.text_tokens)
        if cache_had_no_text or is_wan:
            return ""
    examples = "; ".join(repr(task) for task in tasks[:RECORDED_TASKS])
    known = f" Its tasks include: {examples}." if tasks else ""
    raise UserError(
        f"This model always trained with a task's text, and never with the empty prompt. Give {what_to_give}.{known}"
    )
