"""How the robot's state and the objects' poses follow an action.

Three things hold by construction, whatever the actions. An object is rigid, it moves only while the robot is within
its reach, and it moves only while the robot does. The recordings teach the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import UserError
from ..state import StateHistory, StateNetwork, Trajectory, fit_linear
from .contact import Contact
from .layers import mlp
from .robot import project
from .scene import Scene
from .sprites import rotated
from .whitening import ContactWhitening

STATE_WIDTH = 64
STILL = 0.1
"""An object whose texels go less far in a row, in pixels, has stayed."""
MOVE = 0.5
"""An object whose texels go this many pixels in a row has clearly moved."""
MOVING_EPISODES = 0.1
"""An object that leaves its place in fewer of the episodes, such as a goal, is fixed."""
REACH_QUANTILE = 0.98
REACH_MARGIN = 1.25
"""An object's reach is that margin beyond nearly all the distances at which the robot has set it moving."""
SLOW = 0.75
USUAL_PUSH = 1.2
MOST_PARTS = 24
"""Near a solid object, a move is cut into parts of `SLOW` times the robot's mean speed, or of `USUAL_PUSH` times its
median speed while it moves an object if that is more. Slower parts would be as unfamiliar as faster ones."""


class NothingMoves(UserError):
    """The recordings show objects, and the robot moves none of them."""


class Rollout(NamedTuple):
    """States [B,T,S] and poses [B,T,K,3] after each action, and the logits [B,T,M] that each movable object moved."""

    states: Tensor
    poses: Tensor
    gates: Tensor
    history: StateHistory


def pose_scales(scene: Scene) -> Tensor:
    """Return [K,3], by which to multiply a change of pose for the distance that the object's texels go."""
    return torch.tensor([[1, 1, sprite.radius * sprite.turns] for sprite in scene.sprites])


def movable_objects(scene: Scene, tracks: Sequence[Tensor]) -> list[int]:
    """Return the objects that leave their first place, by more than their own radius, in enough of the tracks."""
    scales = pose_scales(scene)
    farthest = torch.stack([((poses - poses[0]) * scales).norm(dim=2).amax(dim=0) for poses in tracks])
    radii = torch.tensor([sprite.radius for sprite in scene.sprites])
    shares = (farthest > radii.clamp_min(MOVE)).float().mean(dim=0)
    return (shares >= MOVING_EPISODES).nonzero()[:, 0].tolist()


def _reach(paths: Sequence[Tensor], tracks: Sequence[Tensor], moves: Sequence[Tensor], default: Tensor) -> Tensor:
    """Return an object's reach from the robot's places [T+1,2], its own poses [T+1,3], and whether it moved [T]."""
    distances = []
    for path, poses, is_moving in zip(paths, tracks, moves, strict=True):
        begins = is_moving & ~torch.cat([is_moving.new_zeros(1), is_moving[:-1]])
        ends = torch.stack([path[:-1], path[1:]])
        distances.append((ends - poses[:-1, :2]).norm(dim=2).amin(dim=0)[begins])
    at_contact = torch.cat(distances)
    if not len(at_contact):
        return default
    return (REACH_MARGIN * at_contact.quantile(REACH_QUANTILE)).clamp_min(1)


def _first_contacts(states: Sequence[Tensor], tracks: Sequence[Tensor], scales: Tensor) -> list[Tensor]:
    """Return the state and an object's position [2,S+2] as it leaves its first place, in each episode where it does."""
    contacts = []
    for state, poses in zip(states, tracks, strict=True):
        has_left = ((poses - poses[0]) * scales).norm(dim=1) > MOVE
        if has_left.any():
            first = int(has_left.nonzero()[0])
            contacts.append(torch.cat([state, poses[:, :2]], dim=1)[first - 1 : first + 1])
    return contacts


class ObjectDynamics(nn.Module):
    """Steps the robot as a `StateNetwork` does, and each movable object by an MLP of the robot's path in its frame.

    Args:
        scene: The scene. The dynamics keep a copy of what they need of it.
        action_dim: The numbers in an action.
        movable: The objects that can move.
        width: The width of each object's MLP.
    """

    contacts: Any
    whitenings: Any
    projection: Tensor
    scales: Tensor
    radii: Tensor
    reach: Tensor
    robot_speed: Tensor
    part_length: Tensor
    action_low: Tensor
    action_high: Tensor
    centre: Tensor

    def __init__(self, scene: Scene, action_dim: int, movable: Sequence[int], width: int) -> None:
        super().__init__()
        self.movable = list(movable)
        self.whitenings = nn.ModuleList(ContactWhitening(scene.state_dim) for _ in movable)
        whitened_dim = scene.state_dim + 2
        self.robot = StateNetwork(STATE_WIDTH)
        self.robot.build(scene.state_dim, action_dim, context_dim=whitened_dim * len(movable))
        self.context_dim = 2 * scene.state_dim + action_dim + 2
        self.objects = nn.ModuleList(mlp(8 + self.context_dim + whitened_dim, width, 5) for _ in movable)
        self.contacts = nn.ModuleList(Contact(scene, number) for number in movable)
        self.register_buffer("projection", scene.projection.cpu().clone())
        self.register_buffer("scales", torch.ones(len(scene.turns), 3))
        self.register_buffer("radii", torch.ones(len(scene.turns)))
        self.register_buffer("reach", torch.ones(len(scene.turns)))
        self.register_buffer("robot_speed", torch.ones(()))
        self.register_buffer("part_length", torch.ones(()))
        self.register_buffer("action_low", torch.zeros(action_dim))
        self.register_buffer("action_high", torch.zeros(action_dim))
        self.register_buffer("centre", torch.tensor(scene.size[::-1]) / 2)

    def fit_statistics(self, scene: Scene, trajectories: Sequence[Trajectory], tracks: Sequence[Tensor]) -> None:
        """Fit all that is not learnt by gradients. `tracks` are the poses [T+1,K,3] of each trajectory."""
        fit_linear(self.robot.linear, trajectories)
        actions = torch.cat([trajectory.action for trajectory in trajectories])
        self.action_low.copy_(actions.amin(dim=0))
        self.action_high.copy_(actions.amax(dim=0))
        self.scales.copy_(pose_scales(scene))
        self.radii.copy_(torch.tensor([sprite.radius for sprite in scene.sprites]))
        paths = [self.place(trajectory.state) for trajectory in trajectories]
        speeds = torch.cat([path.diff(dim=0).norm(dim=1) for path in paths])
        self.robot_speed.copy_(speeds.mean().clamp_min(1e-3))
        changes = torch.cat([poses.diff(dim=0) for poses in tracks]) * self.scales
        is_pushing = (changes[:, self.movable].norm(dim=2) > STILL).any(dim=1)
        self.part_length.copy_((SLOW * self.robot_speed).fmax(USUAL_PUSH * speeds[is_pushing].nanmedian()))

        states = [trajectory.state for trajectory in trajectories]
        for number, contact, whitening in zip(self.movable, self.contacts, self.whitenings, strict=True):
            own_tracks = [poses[:, number] for poses in tracks]
            moves = [(own.diff(dim=0) * self.scales[number]).norm(dim=1) > MOVE for own in own_tracks]
            contact.fit(paths, own_tracks)
            self.reach[number] = _reach(paths, own_tracks, moves, default=4 * self.radii[number])
            spread = torch.cat(own_tracks)[:, :2].std(dim=0).clamp_min(1)
            scale = torch.cat([self.robot.linear.state_scale(), spread])
            whitening.fit(_first_contacts(states, own_tracks, self.scales[number]), scale)

    def place(self, state: Tensor) -> Tensor:
        """Return the robot's x and y."""
        return project(state, self.projection)

    def standardized(self, state: Tensor) -> Tensor:
        linear = self.robot.linear
        return (state - linear.state_mean) / linear.state_scale()

    def holding_action(self, state: Tensor) -> Tensor:
        """Return the action [B,A] that keeps the robot where it is."""
        return self.robot.linear.holding_action(state).clamp(self.action_low, self.action_high)

    def forward(self, history: StateHistory, poses: Tensor, actions: Tensor, noise: Tensor | None = None) -> Rollout:
        """Take actions [B,T,A] from poses [B,K,3]. In training, `noise` [B,T,context_dim] blurs the context."""
        steps = []
        for row, action in enumerate(actions.unbind(dim=1)):
            after = self._step_robot(history, poses, action)
            own_noise = None if noise is None else noise[:, row]
            poses, gates = self._step_objects(history.state, after.state_change, poses, action, own_noise)
            history = after
            steps.append((history.state, poses, gates))
        states, tracks, gates = (torch.stack(values, dim=1) for values in zip(*steps, strict=True))
        return Rollout(states, tracks, gates, history)

    def step_finely(self, history: StateHistory, poses: Tensor, action: Tensor) -> tuple[StateHistory, Tensor]:
        """Take one action [B,A], and keep the robot out of the solid objects.

        The MLPs know only the contacts and the speeds of the recordings. A fast move within reach of a solid object is
        therefore cut into slow ones, after each of which the object is pushed clear. That waits for the device, so
        `forward` does not do it.
        """
        after = self._step_robot(history, poses, action)
        place = self.place(history.state)
        speed = (self.place(after.state) - place).norm(dim=1, keepdim=True)
        is_near = (place[:, None] - poses[..., :2]).norm(dim=2) < self.reach + speed
        is_active = is_near[:, self.movable].any(dim=1, keepdim=True)
        if not is_active.any():
            return after, poses
        pairs = zip(self.movable, self.contacts, strict=True)
        solid = {number: contact for number, contact in pairs if contact.clearance > 0}
        slow_parts = (speed / self.part_length).ceil().clamp(1, MOST_PARTS)
        parts = torch.where(is_near[:, list(solid)].any(dim=1, keepdim=True), slow_parts, 1)

        count = int(parts.max())
        change = after.state_change / parts
        states = history.state + torch.arange(count, device=change.device)[:, None, None] * change
        actions = action[None]
        if count > 1:
            holding = self.holding_action(states.flatten(0, 1)).unflatten(0, (count, -1))
            actions = holding + (action - holding[0]) / parts
        for part, (state, own_action) in enumerate(zip(states, actions, strict=True)):
            moved, _ = self._step_objects(state, change, poses, own_action, None)
            end = self.place(state + change)
            for number, contact in solid.items():
                moved[:, number] = contact.pushed_out(moved[:, number], end, speed / parts, self.scales[number, 2])
            poses = torch.where((is_active & (part < parts))[:, None], moved, poses)
        return after, poses

    def _step_robot(self, history: StateHistory, poses: Tensor, action: Tensor) -> StateHistory:
        """Fingers stop on an object, so the robot's step sees where each one is."""
        nearby = []
        for number, whitening in zip(self.movable, self.whitenings, strict=True):
            nearby.append(whitening(history.state, poses[:, number, :2]).detach())
        return self.robot.step(history, action, *nearby)

    def _step_objects(
        self, state: Tensor, change: Tensor, poses: Tensor, action: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the poses once the robot's state has changed by this much, and the movable objects' gates."""
        linear = self.robot.linear
        state = state.detach()  # An object's error would otherwise teach the robot to steer towards it.
        change = change.detach()
        path = torch.stack([self.place(state), self.place(state + change)], dim=1)
        state_change = change / linear.state_change_std
        robot = [self.standardized(state), state_change, (action - linear.action_mean) / linear.action_std]
        new_poses = list(poses.unbind(dim=1))
        gates = []
        for number, network, whitening, contact in zip(
            self.movable, self.objects, self.whitenings, self.contacts, strict=True
        ):
            pose = poses[:, number]
            context = torch.cat([*robot, 2 * pose[:, :2] / self.centre - 2], dim=1)
            if noise is not None:
                context = context + noise
            can_overlap = contact.clearance == 0  # A solid object is pushed from any side, so its own frame is enough.
            context = torch.cat([context, can_overlap * whitening(state, pose[:, :2])], dim=1)
            move, gate = self._move(number, network, pose, path, state_change, context)
            new_poses[number] = pose + move
            gates.append(gate)
        return torch.stack(new_poses, dim=1), torch.stack(gates, dim=1)

    def _move(
        self, number: int, network: nn.Module, pose: Tensor, path: Tensor, state_change: Tensor, context: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return an object's change of pose [B,3] as the robot goes along a path [B,2,2], and its gate's logit [B]."""
        radius = self.radii[number]
        path = rotated(path - pose[:, None, :2], -pose[:, 2:])
        distances = (path.square().sum(dim=2) + 1e-6).sqrt()
        velocity = path[:, 1] - path[:, 0]
        squared_speed = velocity.square().sum(dim=1, keepdim=True)
        speed = (squared_speed + 1e-4).sqrt()
        slow = 0.3 * self.robot_speed
        geometry = [2 * path.flatten(1) / radius, 2 * velocity / (speed + slow), speed / self.robot_speed]
        outputs = network(torch.cat([*geometry, distances[:, 1:] / radius, context], dim=1)).float()
        push, turn, carry, gate = outputs.split([2, 1, 1, 1], dim=1)

        # A gripper that closes can move an object without moving in the picture, so the whole state's change counts.
        effort = (squared_speed + slow.square() * state_change.square().mean(dim=1, keepdim=True) + 1e-12).sqrt()
        shift = rotated(carry * velocity + effort * push, pose[:, 2])
        turn = effort * turn * self.scales[number, 2] / radius.square()
        gate = 3 * gate
        share = (1.2 * gate.sigmoid() - 0.1).clamp(0, 1)  # It reaches exactly 0, so that nothing creeps.
        is_in_reach = distances.amin(dim=1, keepdim=True) < self.reach[number]
        return share * is_in_reach * torch.cat([shift, turn], dim=1), gate[:, 0]
