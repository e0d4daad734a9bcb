"""Fitting a `PPO` module to a checkpoint, before its weights are loaded."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError
from ..core.io.checkpoint import KEY, check_header
from ..core.training.ema import renew_weight_averages
from .checks import require_same_spaces
from .environments import Spaces
from .layout import Layout

if TYPE_CHECKING:
    from .module import PPO


def match_checkpoint(agent: "PPO", checkpoint: dict[str, Any], name: object = "The checkpoint") -> None:
    """Build the agent with the checkpoint's layout, so an agent that took images as flat vectors still does."""
    check_header(checkpoint, agent.pipeline, name)
    spaces = Spaces._make(checkpoint[KEY]["spaces"])
    layout = Layout.stored(checkpoint[KEY])
    if agent.spaces is not None:
        require_same_spaces(spaces, layout, agent.spaces, agent.layout)

    normalizes = bool(checkpoint["hyper_parameters"].get("normalize_observations"))
    adopts_normalization = agent.chooses_normalization and agent.options.normalize_observations is not normalizes
    if adopts_normalization:
        agent.hparams["normalize_observations"] = normalizes
    old_network = agent.network
    if agent.spaces is None or layout != agent.layout or adopts_normalization:
        agent.build_agent(spaces, layout)
    has_new_layers = agent.network is not old_network or adopts_normalization
    if has_new_layers and agent.stage == "fit":
        renew_weight_averages(agent)


def require_same_normalization(saved: Mapping[str, Any], options: Mapping[str, Any], name: object) -> None:
    for option in ("normalize_observations", "normalize_rewards"):
        value = saved.get(option, False)
        if value != options.get(option, False):
            raise UserError(f"{name} was trained with {option} {str(value).lower()}. Set --model.{option} alike.")
