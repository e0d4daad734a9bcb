"""AdamW, with Muon for the weight matrices of a network's linear and convolutional layers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from .distributed.tensors import gather, local_shard, shard_like
from .errors import UserError, require_at_least
from .lightning.internals import foreach_add_, foreach_lerp_, foreach_mul_
from .protocols import HasHiddenLayers
from .training.blocks import repeated_blocks
from .training.schedules import constant

MuonLayers = Literal["blocks", "hidden"]

MUON_MOMENTUM = 0.95
TENSOR_ORDER = "tensor_order"
"""The key, in a loaded optimiser state, that lists the keys of the checkpoint's `state_dict` in order."""


@dataclass(frozen=True)
class ParamGroup:
    """A group of parameters whose settings differ from those of their `OptimizerConfig`.

    Attributes:
        parameters: The parameters in the group.
        lr_scale: A multiplier on their learning rate.
        decays: Whether weight decay applies to them.
        tensor_clip: If given, each parameter's gradient is also clipped to this norm, after the global clipping.
    """

    parameters: Sequence[nn.Parameter]
    lr_scale: float = 1.0
    decays: bool = True
    tensor_clip: float | None = None


def scaled_groups(network: nn.Module, scales: Mapping[str, float] | None, argument: str) -> list[ParamGroup]:
    """Make a group for each named part of the network, such as `decoder.last_layer`. The longest match wins."""
    if not scales:
        return []
    named = dict(network.named_parameters())
    shortest_first = sorted(scales, key=lambda part: (len(part), part))
    groups = []
    for part in shortest_first:
        scale = scales[part]
        require_at_least(0, **{f"{argument} of {part}": scale})
        members = [parameter for name, parameter in named.items() if f"{name}.".startswith(f"{part}.")]
        if not members:
            parts = ", ".join(_top_parts(named))
            raise UserError(f"{argument} names {part}, which is no part of the network. It has {parts}.")
        groups.append(ParamGroup(members, scale))
    return groups


def _top_parts(parameter_names: Iterable[str]) -> list[str]:
    """Return the first two levels of these dotted names, each once."""
    parts = []
    for name in parameter_names:
        part = ".".join(name.split(".")[:2])
        if part not in parts:
            parts.append(part)
    return parts


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings of one optimiser. `TrainingModule.optimizer_configs` returns a list of these.

    Attributes:
        network: The module whose trainable parameters this optimiser trains.
        schedule: A function from the update's number to a learning-rate multiplier, such as a `Schedule`.
        lr: AdamW's peak learning rate.
        muon_lr: Muon's peak learning rate, for the matrices of the `muon_layers`. None uses only AdamW.
        betas: AdamW's betas.
        weight_decay: Decoupled weight decay, which applies only to parameters of two or more dimensions.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        prefix: A prefix for this optimiser's logged keys, such as `lr` and `grad_norm`.
        groups: Parameters with settings of their own. If two groups hold a parameter, the later one applies.
        eps: AdamW's epsilon.
        muon_layers: Muon trains the linear and convolutional layers in the repeated `blocks`. With `hidden`, it also
            trains those that the network lists as its `hidden_layers`.
    """

    network: nn.Module
    schedule: Callable[[int], float] = constant
    lr: float = 1e-3
    muon_lr: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    gradient_clip_val: float | None = None
    prefix: str = ""
    groups: Sequence[ParamGroup] = ()
    eps: float = 1e-8
    muon_layers: MuonLayers = "blocks"


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of [N,rows,columns] close to 1, by five quintic Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices
    if tall:
        x = x.mT
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        polynomial = (gram @ gram).mul_(2.0315).add_(gram, alpha=-4.7750)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = polynomial @ x
    if tall:
        x = x.mT
    return x.to(matrices.dtype)


def _saved_keys(saved: Mapping[str, Any], own: Mapping[str, Any], order: Sequence[str]) -> dict[str, Any]:
    """Map each parameter's name to its key in a saved optimiser group.

    A checkpoint without `param_names` lists its parameters in the `order` of its weights, which may differ from the
    order in a network that was built another way.
    """
    keys = saved["params"]
    places = {name: place for place, name in enumerate(order)}
    if isinstance(keys[0], str):  # torch.distributed.checkpoint has matched them already.
        return dict(zip(own["param_names"], keys, strict=True))
    if saved.get("param_names"):
        names = saved["param_names"]
    elif places.keys() >= set(own["param_names"]):
        names = sorted(own["param_names"], key=places.__getitem__)
    else:
        names = own["param_names"]
    return dict(zip(names, keys, strict=True))


def _muon_matrices(config: OptimizerConfig) -> set[Tensor]:
    """Return the weights that Muon trains: those of linear and convolutional layers."""
    matrices: set[Tensor] = set()
    if config.muon_lr is None:
        return matrices
    parts = list(repeated_blocks(config.network))
    if config.muon_layers == "hidden" and isinstance(config.network, HasHiddenLayers):
        parts += config.network.hidden_layers
    for part in parts:
        for layer in part.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
                matrices.add(layer.weight)
    return matrices


def _param_groups(config: OptimizerConfig) -> list[dict[str, Any]]:
    """Split each of the config's groups into AdamW's with weight decay, AdamW's without it, and Muon's."""
    matrices = _muon_matrices(config)
    usual = ParamGroup(())
    group_of = {}
    for group in config.groups:
        group_of.update(dict.fromkeys(group.parameters, group))
    trained = [p for p in config.network.parameters() if p.requires_grad]

    groups: list[dict[str, Any]] = []
    for group in (usual, *config.groups):
        members = [p for p in trained if group_of.get(p, usual) is group]
        for_muon = [p for p in members if p in matrices]
        decayed = [p for p in members if p not in matrices and p.ndim > 1]
        undecayed = [p for p in members if p not in matrices and p.ndim <= 1]
        weight_decay = config.weight_decay if group.decays else 0.0
        shared = {"lr_scale": group.lr_scale, "tensor_clip": group.tensor_clip, "weight_decay": weight_decay}
        groups.append({**shared, "params": decayed})
        groups.append({**shared, "params": undecayed, "weight_decay": 0.0})
        groups.append({**shared, "params": for_muon, "lr": config.muon_lr, "muon": True})
    return [group for group in groups if group["params"]]


def _layout(groups: Sequence[Mapping[str, Any]]) -> list[tuple[bool, int]]:
    return [(group.get("muon", False), len(group["params"])) for group in groups]


class MuonAdamW(torch.optim.Optimizer):
    """One optimiser for an `OptimizerConfig`, on whole or FSDP2-sharded parameters.

    Muon is Jordan et al. (2024), with its update scaled to AdamW's size as in Liu et al. (2025, arXiv 2502.16982).
    All state exists from the start, so an optimiser that has not stepped yet saves and loads like any other.
    """

    _MAX_STACK = 2**24
    """Matrices of the same shape are orthogonalised in batches of up to this many elements."""

    def __init__(self, config: OptimizerConfig, names: Mapping[nn.Parameter, str] | None = None) -> None:
        """`names` maps each parameter to its name in a checkpoint, which is used to match its saved state."""
        name_of = {p: name for name, p in config.network.named_parameters()}
        if names is not None:
            name_of.update(names)
        defaults = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps, "muon": False}
        super().__init__(_param_groups(config), defaults)
        self.config = config
        for group in self.param_groups:
            group["peak_lr"] = group["lr"]
            group["lr"] = group["peak_lr"] * group["lr_scale"]
            group["param_names"] = [name_of[p] for p in group["params"]]
            for p in group["params"]:
                self.state[p]["exp_avg"] = torch.zeros_like(p)
                if not group["muon"]:
                    self.state[p]["exp_avg_sq"] = torch.zeros_like(p)
                    self.state[p]["step"] = torch.zeros((), dtype=torch.float32, device=p.device)

    def follow_schedule(self, step: int) -> None:
        """Set the learning rates of update number `step`."""
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * group["lr_scale"] * self.config.schedule(step)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the moments but keep this run's hyperparameters, so a new learning rate takes effect on resuming."""
        saved_groups = state_dict["param_groups"]
        order = state_dict.get(TENSOR_ORDER, ())
        mismatch = UserError(
            "The checkpoint's optimiser covers other parameters, or differs in its groups or its use of Muon. "
            "Resume with the same settings, or start a new run from its weights with init_from."
        )
        if _layout(saved_groups) != _layout(self.param_groups):
            raise mismatch
        keys = []
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            found = _saved_keys(saved, group, order)
            if found.keys() != set(group["param_names"]):
                raise mismatch
            keys.append(found)
        for found, group in zip(keys, self.param_groups, strict=True):
            for p, parameter_name in zip(group["params"], group["param_names"], strict=True):
                saved_state = state_dict["state"][found[parameter_name]]
                for name, tensor in self.state[p].items():
                    tensor.copy_(shard_like(saved_state[name], tensor))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            if not params:
                continue
            if group["muon"]:
                self._muon(params, group)
            else:
                self._adamw(params, group)

    def _adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        params = [p for p in params if local_shard(p).numel()]
        adamw(
            [local_shard(p) for p in params],
            [local_shard(p.grad) for p in params],
            [local_shard(self.state[p]["exp_avg"]) for p in params],
            [local_shard(self.state[p]["exp_avg_sq"]) for p in params],
            [],
            [self.state[p]["step"] for p in params],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _muon(self, params: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        for shape, alike in by_shape.items():
            count = max(1, self._MAX_STACK // shape.numel())
            for start in range(0, len(alike), count):
                self._muon_stack(alike[start : start + count], group)

    def _muon_stack(self, params: list[Any], group: dict[str, Any]) -> None:
        """Update parameters of one shape, each of which is treated as a matrix [shape[0], the rest]."""
        shape = params[0].shape
        grads = [p.grad for p in params]
        momenta = [self.state[p]["exp_avg"] for p in params]
        foreach_lerp_([local_shard(m) for m in momenta], [local_shard(g) for g in grads], 1 - MUON_MOMENTUM)
        nesterov = [gather(torch.lerp(g, m, MUON_MOMENTUM)) for g, m in zip(grads, momenta, strict=True)]

        matrices = torch.stack(nesterov).flatten(2)
        _, rows, columns = matrices.shape
        orthogonal = orthogonalize(matrices).reshape(-1, *shape)
        updates = [local_shard(shard_like(update, p)) for update, p in zip(orthogonal, params, strict=True)]

        weights = [local_shard(p) for p in params]
        if group["weight_decay"]:
            foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        step_size = group["lr"] * 0.2 * max(rows, columns) ** 0.5
        foreach_add_(weights, updates, alpha=-step_size)
