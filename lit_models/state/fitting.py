"""Fitting `LinearDynamics` to recordings.

For each number of the state, least squares fits many small models of a single step. The one that best predicts whole
clips from their first states is kept, since a model can fit each step by momentum alone, and then ignore its actions.
Most candidates read one number of the action, as a joint follows its target or integrates its velocity. A single
episode determines such a model, and it holds for actions unlike the recorded ones.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .linear import LinearDynamics, Transition

RIDGE = 1e-9
CONSTANT = 1e-6
"""A number whose standard deviation is below this does not vary."""
CLIPS = 128
CLIP_STEPS = 60
SINGLE_ACTION_WEIGHTS = 5
ROWS_PER_WEIGHT = 10
"""A candidate that reads the whole action needs this many rows for each weight, or it would fit their noise."""
LONGEST_LAG = 200
"""A fit with a longer time constant, in rows, is an integrator that leaks. It would move a robot that should rest."""
OTHER_ACTION_PENALTY = 1.2
ALL_ACTIONS_PENALTY = 2.0
"""A candidate's error is multiplied by these, unless it reads no action, or only the one at its own index."""
INTEGRATOR_PENALTY = 1.5
"""An integrator must be this much better again, since one that is fitted to a position target would creep for ever."""
PARKED_FOLLOWING = 0.2
"""The share of the way to its target that a joint goes in a row, if the recordings never show it moving."""
LEAST_RESPONSE = 0.5
PARKED_TOLERANCE = 3.0
"""A fit that ends up following less than that share of a target's move must be this much better than following."""
STATE, STATE_CHANGE, BIAS, FIRST_ACTION = range(4)
"""The order of a candidate's weights. Those of the action's numbers come last, and then those of their changes."""
ACTION, ACTION_CHANGE = range(2)


class Trajectory(NamedTuple):
    """States [T+1,S], and the actions [T,A] between them."""

    state: Tensor
    action: Tensor


class _Form(NamedTuple):
    """The terms that a candidate has. One that `jumps` goes at once where the action says."""

    state_terms: tuple[int, ...]
    action_terms: tuple[int, ...]
    jumps: bool = False

    @property
    def integrates(self) -> bool:
        return ACTION in self.action_terms and STATE not in self.state_terms and not self.jumps


_FORMS = (
    _Form((STATE, BIAS), (ACTION,)),  # A first-order lag.
    _Form((STATE, STATE_CHANGE, BIAS), (ACTION,)),  # A damped spring.
    _Form((STATE, STATE_CHANGE, BIAS), (ACTION, ACTION_CHANGE)),
    _Form((STATE_CHANGE,), (ACTION_CHANGE,)),  # A joint that keeps its offset from its target.
    _Form((BIAS,), (ACTION, ACTION_CHANGE), jumps=True),  # A state that was recorded as the action.
    _Form((BIAS,), (ACTION,)),  # The integral of a velocity.
    _Form((STATE_CHANGE, BIAS), (ACTION, ACTION_CHANGE)),
)


def fit_linear(model: LinearDynamics, trajectories: Sequence[Trajectory]) -> None:
    """Set the statistics and the weights. The model and the trajectories must be on the CPU."""
    raw, changes = _transitions(trajectories)
    model.state_mean.copy_(raw.state.mean(dim=0))
    model.action_mean.copy_(raw.action.mean(dim=0))
    model.state_std.copy_(_std(raw.state))
    model.action_std.copy_(_std(raw.action))
    model.state_change_std.copy_(_std(changes))
    model.action_change_std.copy_(_std(raw.action_change))

    steps = model.standardize(raw)
    inputs = torch.cat([steps.state, steps.state_change, _drives(steps)], dim=1)
    covariance = inputs.T @ inputs / len(inputs)
    with_changes = inputs.T @ changes / len(inputs)
    clips = _clips(trajectories)
    state_dim = changes.shape[1]
    takes_targets = _takes_targets(raw)
    most_weights = max(SINGLE_ACTION_WEIGHTS, len(changes) // ROWS_PER_WEIGHT)
    for number in range(state_dim):
        own = [number, state_dim + number, *range(2 * state_dim, len(covariance))]
        weights, penalties = _candidates(model, number, covariance[own][:, own], with_changes[own, number])
        if takes_targets:
            weights[0] = _following(model, number)
        errors = penalties * _clip_errors(model, number, weights, clips)
        errors[weights.count_nonzero(dim=1) > most_weights] = math.inf
        best = weights[errors.argmin()]
        if takes_targets and _ignores_target(model, number, best) and errors[0] <= PARKED_TOLERANCE * errors.min():
            best = weights[0]
        model.state_weight[number] = best[STATE]
        model.state_change_weight[number] = best[STATE_CHANGE]
        model.bias[number] = best[BIAS]
        model.action_weight[:, number] = best[FIRST_ACTION:]

    residuals = changes - model(Transition(*(values.float() for values in steps)))
    model.residual_std.copy_(residuals.square().mean(dim=0).sqrt())


def _takes_targets(raw: Transition) -> bool:
    """Return whether the actions are position targets for the state, judging by whether any number stays near its."""
    if raw.state.shape != raw.action.shape:
        return False
    distance = (raw.state - raw.action).abs().mean(dim=0)
    return bool((distance < raw.state.std(dim=0, correction=0) / 2).any())


def _ignores_target(model: LinearDynamics, number: int, weights: Tensor) -> bool:
    pull = weights[STATE] / model.state_std[number]
    drive = weights[FIRST_ACTION + number] / model.action_std[number]
    return bool(drive.abs() <= LEAST_RESPONSE * pull.abs())


def _following(model: LinearDynamics, number: int) -> Tensor:
    """Return the weights of a joint that follows its own target, at its usual offset.

    They take the place of holding still, which would fit a parked arm as well, and then ignore a policy that moves it.
    """
    weights = torch.zeros(FIRST_ACTION + 2 * len(model.action_mean))
    weights[STATE] = -PARKED_FOLLOWING * model.state_std[number]
    weights[FIRST_ACTION + number] = PARKED_FOLLOWING * model.action_std[number]
    return weights


def _candidates(model: LinearDynamics, number: int, covariance: Tensor, with_change: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights [C,3+2A] of one number's candidates, and their penalties [C]. The first holds still."""
    action_dim = len(model.action_mean)
    actions = FIRST_ACTION + torch.arange(action_dim)
    single_penalties = torch.full((action_dim,), OTHER_ACTION_PENALTY)
    if action_dim == len(model.state_mean):
        single_penalties[number] = 1
    weights = [with_change.new_zeros(1, len(with_change))]
    penalties = [torch.ones(1)]
    each_alone = actions[:, None], single_penalties
    all_together = actions[None], torch.tensor([ALL_ACTIONS_PENALTY])
    for read, own_penalties in (each_alone, all_together):
        for form in _FORMS:
            parts = [torch.tensor(form.state_terms).expand(len(read), -1)]
            parts += [term * action_dim + read for term in form.action_terms]
            fixed = torch.zeros_like(with_change)
            if form.jumps:
                fixed[STATE] = -model.state_std[number]
            fitted = _least_squares(covariance, with_change - covariance @ fixed, torch.cat(parts, dim=1))
            weights.append(fixed + fitted)
            penalties.append(own_penalties * (INTEGRATOR_PENALTY if form.integrates else 1))
    return torch.cat(weights), torch.cat(penalties)


def _least_squares(covariance: Tensor, with_target: Tensor, columns: Tensor) -> Tensor:
    """Solve a regression on each row of `columns` [C,k]. Return weights [C,D], which are 0 in the other columns."""
    matrices = covariance[columns[:, :, None], columns[:, None]] + RIDGE * torch.eye(columns.shape[1])
    solutions = torch.linalg.solve(matrices, with_target[columns][..., None])[..., 0]
    return solutions.new_zeros(len(columns), len(with_target)).scatter_(1, columns, solutions)


def _clip_errors(model: LinearDynamics, number: int, weights: Tensor, clips: Trajectory) -> Tensor:
    """Return each candidate's mean absolute error [C] over the clips, from rest. An unsound one's is infinite."""
    pull = weights[:, STATE] / model.state_std[number]
    momentum = weights[:, STATE_CHANGE] / model.state_change_std[number]
    drives = _drives(model.standardize(_steps_of(clips)))
    truth = clips.state[:, :, number, None] - model.state_mean[number]
    state = truth[:, 0]
    change = torch.zeros_like(state)
    errors = torch.zeros_like(pull)
    for step in range(drives.shape[1]):
        change = pull * state + momentum * change + drives[:, step] @ weights[:, BIAS:].T
        state = state + change
        errors += (state - truth[:, step + 1]).abs().mean(dim=0)
    # Jury's test, which an integrator, with no pull, just passes.
    is_stable = (pull <= 0) & (momentum < 1) & (pull + 2 * momentum > -2)
    leaks = (pull < 0) & (-pull * LONGEST_LAG < 1 - momentum)
    return torch.where(is_stable & ~leaks, errors / drives.shape[1], math.inf)


def _drives(standardized: Transition) -> Tensor:
    """Return the inputs [...,1+2A] that do not depend on the state, in the order of their weights."""
    one = torch.ones_like(standardized.action[..., :1])
    return torch.cat([one, standardized.action, standardized.action_change], dim=-1)


def _steps_of(trajectory: Trajectory) -> Transition:
    """Return each step in float64. The changes before the first are taken to be 0."""
    state = trajectory.state[..., :-1, :].double()
    action = trajectory.action.double()
    state_change = state.diff(dim=-2, prepend=state[..., :1, :])
    action_change = action.diff(dim=-2, prepend=action[..., :1, :])
    return Transition(state, state_change, action, action_change)


def _transitions(trajectories: Sequence[Trajectory]) -> tuple[Transition, Tensor]:
    """Return all the steps, and the change of state that followed each.

    A trajectory's first step has no known changes, and so is left out unless there are no others.
    """
    has_later_steps = any(len(trajectory.action) > 1 for trajectory in trajectories)
    first = 1 if has_later_steps else 0
    parts = []
    for trajectory in trajectories:
        columns = *_steps_of(trajectory), trajectory.state.double().diff(dim=0)
        parts.append([column[first:] for column in columns])
    *inputs, changes = (torch.cat(column) for column in zip(*parts, strict=True))
    return Transition(*inputs), changes


def _clips(trajectories: Sequence[Trajectory]) -> Trajectory:
    """Stack up to `CLIPS` evenly spaced clips, in float64."""
    steps = min(CLIP_STEPS, statistics.median_low(len(trajectory.action) for trajectory in trajectories))
    places = []
    for trajectory in trajectories:
        starts = range(0, len(trajectory.action) - steps + 1, math.ceil(steps / 4))
        places += [(trajectory, start) for start in starts]
    chosen = places[:: math.ceil(len(places) / CLIPS)]
    states = [trajectory.state[start : start + steps + 1] for trajectory, start in chosen]
    actions = [trajectory.action[start : start + steps] for trajectory, start in chosen]
    return Trajectory(torch.stack(states).double(), torch.stack(actions).double())


def _std(values: Tensor) -> Tensor:
    std = values.std(dim=0, correction=0)
    return torch.where(std > CONSTANT, std, 1)
