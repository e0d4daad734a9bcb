"""Scoring an object model on held-out episodes, beside controls that must fail."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..core.losses import masked_mean
from ..reward import judge_metrics, judge_scores
from ..state import StateHistory
from .batch import ObjectBatch, at_rows, first_history, mask_of
from .network import ObjectNetworks
from .sprites import pixel_grid

Scores = dict[str, Tensor]
SMALL = 1e-9


def episode_scores(
    networks: ObjectNetworks, batch: ObjectBatch, horizon: int, background: Tensor, labels: Sequence[str]
) -> Scores:
    """Return each episode's scores [B]. `metrics` turns their means into those that are logged."""
    reward, logits = networks.judge(batch["poses"][:, 1:].float())
    return {
        **_picture_scores(networks, batch, background),
        **_horizon_scores(networks, batch, horizon),
        **_control_scores(networks, batch),
        **judge_scores(reward, logits, batch, mask_of(batch), labels),
    }


def _picture_scores(networks: ObjectNetworks, batch: ObjectBatch, background: Tensor) -> Scores:
    truth = batch["pictures"].flatten(2, 3) / 255
    grid = pixel_grid(*networks.renderer.size, truth.device).flatten(0, 1)
    errors = []
    for number in range(truth.shape[1]):  # One picture of each episode at a time bounds the memory.
        one: ObjectBatch = {**batch, "picture_rows": batch["picture_rows"][:, number, None]}
        colours, _ = networks.draw(one, grid.expand(len(truth), -1, -1))
        errors.append((colours.clamp(0, 1) - truth[:, number]).square().mean(dim=(1, 2)))
    return {
        "mse": torch.stack(errors).mean(dim=0),
        "mse_background": (background.flatten(1).T - truth).square().mean(dim=(1, 2, 3)),
    }


def _distance(networks: ObjectNetworks, poses: Tensor, other: Tensor) -> Tensor:
    """Return how far the movable objects' texels lie apart in poses [...,K,3], in pixels."""
    each = ((poses - other) * networks.dynamics.scales).norm(dim=-1)
    return torch.stack([each[..., number] for number in networks.dynamics.movable]).mean(dim=0)


def _horizon_scores(networks: ObjectNetworks, batch: ObjectBatch, horizon: int) -> Scores:
    """Cut each episode into clips of `horizon` actions, and score the objects at the end of each."""
    state = batch["state"].float()
    poses = batch["poses"].float()
    action = batch["action"].float()
    mask = mask_of(batch)
    errors = []
    held = []
    for first in range(0, action.shape[1], horizon):
        history = first_history(batch)
        if first > 0:
            history = StateHistory(state[:, first], state[:, first] - state[:, first - 1], action[:, first - 1])
        rollout = networks.dynamics(history, poses[:, first], action[:, first : first + horizon])
        steps = mask[:, first : first + horizon].sum(dim=1, keepdim=True)
        truth = at_rows(poses, first + steps)[:, 0]
        predicted = at_rows(rollout.poses, (steps - 1).clamp_min(0))[:, 0]
        errors.append(_distance(networks, predicted, truth))
        held.append(_distance(networks, poses[:, first], truth))
    is_recorded = mask[:, ::horizon]
    return {
        "object_error": masked_mean(torch.stack(errors, dim=1), is_recorded),
        "object_error_held": masked_mean(torch.stack(held, dim=1), is_recorded),
    }


def _control_scores(networks: ObjectNetworks, batch: ObjectBatch) -> Scores:
    """Run each whole episode from its first row, and score how far the objects end from where they really ended."""
    history = first_history(batch)
    poses = batch["poses"].float()
    recorded = batch["action"].float()
    steps = mask_of(batch).sum(dim=1, keepdim=True)
    end = at_rows(poses, steps)[:, 0]
    runs = {"recorded": recorded, "idle": networks.dynamics.holding_action(history.state)[:, None].expand_as(recorded)}
    if "wrong_action" in batch:
        runs["wrong"] = batch["wrong_action"].float()

    scores = {"distance_first": _distance(networks, poses[:, 0], end)}
    for name, actions in runs.items():
        rollout = networks.dynamics(history, poses[:, 0], actions)
        last = at_rows(rollout.poses, steps - 1)[:, 0]
        scores[f"distance_{name}"] = _distance(networks, last, end)
        if name == "idle":
            scores["idle_drift"] = _distance(networks, last, poses[:, 0])
    return scores


def metrics(means: Mapping[str, Tensor]) -> Scores:
    """Turn the means of `episode_scores`, and of the losses, into ratios that can be read."""
    kept = ("object_error", "object_error_held", "idle_drift")
    result = {key: value for key, value in means.items() if key in kept or key.endswith("loss")}
    result["psnr"] = -10 * (means["mse"] + SMALL).log10()
    result["psnr_background"] = -10 * (means["mse_background"] + SMALL).log10()
    result["object_error_ratio"] = means["object_error"] / (means["object_error_held"] + SMALL)
    for name in ("recorded", "idle", "wrong"):
        if f"distance_{name}" in means:
            result[f"progress_{name}"] = 1 - (means[f"distance_{name}"] + SMALL) / (means["distance_first"] + SMALL)
    return result | judge_metrics(means)
