"""The interface between `WorldModel` and its network."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from ..batch import Frames, InputSpec
from .state import State


class ClipLayout(NamedTuple):
    """The order of a clip in one pass: every chunk but the last, clean, then the chunks from `first_noisy` on, noisy.

    Attributes:
        chunks: The clip's chunks, as slices of frames.
        first_noisy: The number of the first chunk that is predicted.
        window: How many of the chunks before it a chunk sees, or None for all.
    """

    chunks: Sequence[slice]
    first_noisy: int
    window: int | None

    @property
    def clean(self) -> slice:
        return slice(0, self.chunks[-1].start)

    @property
    def noisy(self) -> slice:
        return slice(self.chunks[self.first_noisy].start, self.chunks[-1].stop)

    def numbers(self) -> list[int]:
        """Each chunk's number in the clip, in the pass's order."""
        return [*range(len(self.chunks) - 1), *range(self.first_noisy, len(self.chunks))]

    def earliest_seen(self, number: int) -> int:
        if self.window is None:
            return 0
        return max(0, number - self.window)

    def both(self, values: Tensor, dim: int = 1) -> Tensor:
        """Rearrange a per-frame tensor of the clip into the pass's order: the clean frames, and then the noisy ones."""
        clean = values.narrow(dim, 0, self.clean.stop)
        noisy = values.narrow(dim, self.noisy.start, self.noisy.stop - self.noisy.start)
        return torch.cat([clean, noisy], dim)


class WorldNetwork(nn.Module):
    """The base class of a world model's networks. [Your own network](own_network.md) has an example.

    A network reads frames into a state with `update`, and predicts the next frames from that state with `predict`.
    A subclass defines those two, and usually `adapt`. The rest is optional.

    The state is the network's own: tensors [B,...] in any nest of tuples, lists, dictionaries and dataclasses. It is
    copied by row when a simulator forks, so neither method may change it in place.
    """

    samples: ClassVar[bool] = True
    """Whether the network denoises, and so is trained by flow matching. If not, it is trained by regression on the next
    frames, and predicts them in one step."""
    builds_on_meta: ClassVar[bool] = False
    """Whether `init_args` and a state dict define the network completely. It is then loaded without first being
    initialised, and `init_from` may change its sizes. A subclass does not inherit this."""
    lora_targets: ClassVar[str | None] = None
    """A regular expression for the names of the linear layers that take LoRA."""
    forward_methods: ClassVar[Sequence[str]] = ("update", "predict")
    """The methods around which FSDP2 all-gathers the weights."""
    reads_direction: bool = False
    """Whether the network reads `Controls.backwards`. Only then does it train on clips that are played backwards."""
    holds_still: bool = False
    """Whether the network needs to know which actions are at rest."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.builds_on_meta = vars(cls).get("builds_on_meta", False)

    def required_settings(self) -> dict[str, Any]:
        """Return the arguments of `WorldModel` that this network needs. They apply by default, and others are refused.

        By default a network predicts the next frame, and a clip's first frame is always given.
        """
        return {"chunk_latent_num": 1, "lone_first_frame": True, "prediction": "clean"}

    def adapt(self, data: InputSpec) -> InputSpec:
        """Build the layers whose sizes depend on the data, and return the inputs that the network reads.

        It is called once, before training or before a checkpoint is loaded. To leave an input out, return for example
        `dataclasses.replace(data, cameras=False)`.
        """
        return data

    def update(self, state: State | None, frames: Frames) -> State:
        """Return the state after these frames, which are true or were predicted. It is None before the first.

        Training may call this twice for the same frames, so it should have no side effect. The new state may share
        tensors with the old one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(state, frames).")

    def predict(self, state: State, frames: Frames) -> Tensor:
        """Return the next frames [B,T,C,H,W], or their velocity under `prediction: velocity`.

        `frames` holds their controls, and their latents mixed with noise. Unless the network `samples`, those latents
        are pure noise. Without `lone_first_frame`, the first chunk has the given frames, and its state is None.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict(state, frames).")

    def trim(self, state: State, window: int) -> State:
        """Return the state without what is older than the last `window` chunks. Only a state that grows needs this."""
        return state

    def prepare_for_sampling(self, state: State | None) -> State | None:
        """Return a state in which to keep work that all the denoising steps of one chunk share."""
        return state

    def state_numel(self, frames: int, height: int, width: int) -> int:
        """Return how many numbers one sample's state holds for these many latent frames, if it grows with them."""
        return 0

    @property
    def knows_empty_prompt(self) -> bool:
        """Whether the weights were pretrained with the empty prompt, which guidance needs."""
        return False

    def set_rest_action(self, rest_action: Sequence[float | None] | None, idle_actions: Sequence[int]) -> None:
        """Take these fields of the data's `InputSpec` when training starts or resumes, if the network `holds_still`."""

    @property
    def runs_layerwise(self) -> bool:
        """Whether the network has `predict_clip`."""
        return False

    def predict_clip(self, clean: Frames, noisy: Frames, layout: ClipLayout) -> Tensor:
        """Return in one pass what `update` and `predict` give for each of the clip's `noisy` chunks in turn."""
        raise NotImplementedError


def builds_on_meta(description: Mapping[str, Any]) -> bool:
    """Return that attribute of the network that a checkpoint describes."""
    try:
        cls = pkgutil.resolve_name(description["class_path"])
    except (ImportError, AttributeError, ValueError):
        return False  # `build_network` reports it.
    return isinstance(cls, type) and issubclass(cls, WorldNetwork) and cls.builds_on_meta
