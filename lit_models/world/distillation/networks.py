"""The networks of a distillation, as whole copies of the teacher or as LoRA adapters on it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch import Tensor, nn

from ...core.errors import UserError
from ..networks.interface import WorldNetwork
from ..networks.kv_cached import as_world_network
from ..weights.lora import base_name
from .adapters import adapter, add_adapters, use_adapter

if TYPE_CHECKING:
    from .module import WorldDistiller

Role = Literal["student", "ema", "teacher", "critic"]
TRAINED: tuple[Role, ...] = ("student", "critic")


@dataclass(frozen=True)
class DistillationNetworks:
    """Finds each role's network among a distiller's modules. Without an EMA, the student stands in for it."""

    model: "WorldDistiller"

    @property
    def shares_backbone(self) -> bool:
        return bool(self.model.options.lora_rank)

    def build(self) -> None:
        """Add the other networks beside the student's, which has the teacher's layers."""
        model = self.model
        hp = model.options
        if not self.shares_backbone:
            model.teacher = copy.deepcopy(model.network).requires_grad_(False)
            model.critic = copy.deepcopy(model.network)
            if hp.ema_decay:
                model.ema = copy.deepcopy(model.network).requires_grad_(False)
            return
        names = [*TRAINED, "ema"] if hp.ema_decay else TRAINED
        targets = str(model.world_network.lora_targets)
        add_adapters(model.network, targets, names, hp.lora_rank, hp.lora_alpha or hp.lora_rank)
        if not self.weights_of("student"):
            raise UserError(f"No linear layer of {type(model.network).__name__} takes LoRA. Leave lora_rank out.")
        if hp.ema_decay:
            self.weights_of("ema").requires_grad_(False)
        use_adapter(model.network, self._resolved("ema"))

    def starting_weights(self, teacher: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Give every network the teacher's weights. Only the adapters keep their own."""
        weights = {}
        for key in self.model.state_dict():
            owner, _, name = key.partition(".")
            if owner == "normalizer":
                weights[key] = teacher[key]
            elif ".lora_" not in key:
                weights[key] = teacher[f"network.{base_name(name)}"]
        return weights

    def continued_weights(self, earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the student and the critic of an earlier distillation. The student starts from its EMA."""
        weights = {}
        for key in self.model.state_dict():
            if self.shares_backbone:
                is_trained = ".lora_" in key
                student = key.replace(".ema.", ".student.")
                average = student.replace(".student.", ".ema.")
            else:
                is_trained = key.startswith(("network.", "ema.", "critic."))
                student = _renamed(key, "ema.", "network.")
                average = _renamed(student, "network.", "ema.")
            if is_trained:
                weights[key] = earlier.get(average, earlier[student])
        return weights

    def weights_of(self, role: Role) -> nn.Module:
        """Return a module that holds the parameters which are this role's own."""
        if self.shares_backbone:
            return adapter(self.model.network, self._resolved(role))
        return self._whole(role)

    @contextmanager
    def running(self, role: Role, compiled: bool = False) -> Iterator[WorldNetwork]:
        """Run this role's network. Its backward pass belongs inside too, since that may recompute the forward pass.

        No dropout applies, because both stages compare one pass with another.
        """
        network = self._whole(role)
        was_training = network.training
        network.eval()
        network.training = compiled  # A network's blocks are compiled only while it is itself in training mode.
        if self.shares_backbone:
            use_adapter(network, None if role == "teacher" else self._resolved(role))
        try:
            yield as_world_network(network)
        finally:
            network.train(was_training)
            if self.shares_backbone:
                use_adapter(network, self._resolved("ema"))

    def _whole(self, role: Role) -> nn.Module:
        name = self._resolved(role)
        if self.shares_backbone or name == "student":
            return self.model.network
        return self.model.get_submodule(name)

    def _resolved(self, role: Role) -> Role:
        if role == "ema" and not self.model.options.ema_decay:
            return "student"
        return role


def _renamed(key: str, prefix: str, new_prefix: str) -> str:
    if key.startswith(prefix):
        return new_prefix + key.removeprefix(prefix)
    return key
