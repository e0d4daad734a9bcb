"""A trained world model that is stepped like a simulator: it takes frames and raw actions, and returns frames."""

import copy
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core.errors import UserError, warn
from ..core.precision import autocast
from .actions import ActionReader, as_tensor
from .bundle import Start, export_folder, read_starts
from .decoding import FrameDecoder
from .loading import load_for_sampling
from .module import WorldModel
from .pictures import encode, finite_uint8, picture_size, preprocess_frames, read_frames
from .sampling import SamplerState

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class _EpisodeState:
    """The state of a batch of rollouts between two steps. Only the decoder is mutated in use.

    Attributes:
        sampler: The sampler's state.
        decoder: The VAE's state.
        waiting: Conditioning latents [B,G,C,h,w] that do not fill a chunk, and so begin the next one.
        waiting_controls: The controls of those latents, [B,G,...].
        w2c: Each rollout's current world-to-camera matrix, [B,4,4] in float64.
        text: The embedded prompt, with a batch size of 1.
    """

    sampler: SamplerState
    decoder: FrameDecoder
    waiting: Tensor
    waiting_controls: Rows
    w2c: np.ndarray
    text: dict[str, Tensor]

    def repeated(self, count: int) -> "_EpisodeState":
        controls = {key: values.repeat(count, axis=0) for key, values in self.waiting_controls.items()}
        sampler = self.sampler if count == 1 else self.sampler.repeated(count)
        waiting, w2c = self.waiting.repeat_interleave(count, dim=0), self.w2c.repeat(count, axis=0)
        return _EpisodeState(sampler, self.decoder.repeated(count), waiting, controls, w2c, self.text)


class Simulator:
    """Steps a world model one chunk at a time. It resizes and encodes frames, aligns actions, and decodes the output.

    Args:
        model: A trained `WorldModel`, on the device where it should run.
        steps: Euler steps for each chunk, by default the model's `sampling_steps`.
        guidance: The scale of classifier-free guidance, by default the model's.
        dtype: bfloat16 or float16 runs the network in mixed precision. The stored weights and the VAE are unchanged.
        dataset: For a model that was trained on several data sets, the name of the one whose robot to simulate.

    Attributes:
        starts: The beginnings of a few recorded episodes, if loaded from an export. Each has a first frame `picture`,
            the raw `actions` that followed it, a `prompt` and an `episode` index.
    """

    def __init__(
        self,
        model: WorldModel,
        steps: int | None = None,
        guidance: float | None = None,
        dtype: torch.dtype | None = None,
        dataset: str | None = None,
    ) -> None:
        if not isinstance(model, WorldModel):
            raise UserError(f"The model is {type(model).__name__}. For a path, use Simulator.from_pretrained.")
        self._low_precision, model = _low_precision(dtype), model.for_dataset(dataset)
        self.model, self._sampler = model.eval(), model.sampler(steps, guidance)
        self._codec, self._origin = model.codec("vae="), model.origin
        self.action_reader = ActionReader(model.normalizer, model.origin)
        self.starts: list[Start] = []
        self._size = picture_size(model.origin, self._codec)
        self._world: _EpisodeState | None = None
        self._misses_prompt = bool(model.normalizer.inputs.text_dim) and not model.options.caption_dropout

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        vae: str | Path | None = None,
        text_encoder: str | Path | None = None,
        tokenizer: str | Path | None = None,
        dataset: str | None = None,
    ) -> Self:
        """Load an export or a checkpoint straight to the device, with a transformer's blocks stored in `dtype`.

        `vae`, `text_encoder` and `tokenizer` give the paths of those components, if they have moved since training.
        """
        model, checkpoint = load_for_sampling(path, device, _low_precision(dtype), dataset)
        moved = {"vae": vae, "text_encoder": text_encoder, "tokenizer": tokenizer}
        model.hparams.update({key: value for key, value in moved.items() if value is not None})
        simulator = cls(model, steps, guidance, dtype)
        simulator.starts = read_starts(export_folder(checkpoint), model.origin.dataset_name)
        return simulator

    @property
    def fps(self) -> float:
        """The frame rate of the generated video."""
        return self._origin.picture_fps

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of the frames. If the checkpoint lacks them, this is None and frames are not resized."""
        return self._size

    @property
    def rows_per_step(self) -> int:
        """The number of action rows that the next `step` takes, one for each video frame of the data set."""
        return self._new_latents(self._world) * self._origin.rows_per_latent

    @property
    def rows_per_chunk(self) -> int:
        """The number of action rows in a full chunk. Only the first step of some models takes fewer."""
        return self.model.chunking.size * self._origin.rows_per_latent

    @property
    def pictures_per_chunk(self) -> int:
        """The number of frames that a step returns for a full chunk."""
        return self.model.chunking.size * self._origin.time_stride

    def reset(self, frames: Any, actions: Any = None, prompt: str | None = None, seed: int = 0) -> np.ndarray:
        """Start an episode from a camera frame, and return that frame as the model sees it: uint8 [h,w,3].

        Args:
            frames: A uint8 frame [H,W,3] of any size, or for several cameras a dictionary of frames by camera name.
                Consecutive frames [T,H,W,3] at the data set's frame rate also show the model how things are moving. An
                item of `starts` supplies both a frame and a prompt.
            actions: With several frames, the T − 1 rows of actions between them.
            prompt: The prompt, for a model that takes text. By default the empty prompt.
            seed: The seed of the noise in all later steps.
        """
        origin, model, stride = self._origin, self.model, self._origin.rows_per_latent
        if isinstance(frames, Start):
            frames, prompt = frames.picture, frames.prompt if prompt is None else prompt
        if not isinstance(seed, int | np.integer):
            raise UserError(f"The seed is {seed!r}; it must be a whole number.")
        cameras = read_frames(frames, origin.views)
        latents, extra = divmod(len(cameras[0]) - 1, stride)
        if extra:
            raise UserError(
                f"This model takes 1 + a multiple of {stride} frames, not {len(cameras[0])}. "
                f"Leave out the first {extra}, and their actions."
            )
        if not latents and actions is not None and (not isinstance(actions, Sized) or len(actions)):
            raise UserError("A single frame has no actions before it. Give the actions to step, and a seed as seed=.")
        reader = self.action_reader
        rows = reader.read(actions, (), latents * stride, "array of given actions") if latents else reader.no_rows()
        controls = reader.controls(rows, latents, np.eye(4))
        text = self._text(prompt)
        if prompt is None and self._misses_prompt:
            self._misses_prompt = False
            warn("This model always trained with a task's text. Give reset a prompt, such as sim.starts[0].prompt.")

        cameras = [camera[:: origin.frame_stride or 1] for camera in cameras]
        pictures = preprocess_frames(cameras, origin.views, self._size or self._own_size(cameras[0])).to(model.device)
        given = encode(self._codec, pictures, origin.causal)
        shown, decoder = model.decoding().start(given, pictures[-1:])
        w2c = controls.get("w2c", np.eye(4)[None])[-1:]
        waiting = {key: values[None] for key, values in controls.items()}
        state = _EpisodeState(SamplerState((int(seed),)), decoder, given, waiting, w2c, text)
        while self._new_latents(state) <= 0:
            _, state = self._sample(state, state.waiting_controls)
        self._world = state
        return finite_uint8(shown[0, -1])

    def step(self, action: Any = None, prompt: str | None = None) -> np.ndarray:
        """Advance by one chunk, and return its frames in order: uint8 [n,h,w,3].

        Args:
            action: Raw actions [rows_per_step,A] as in the data set, or one action [A] to repeat. Row t is the action
                taken after frame t is seen. A camera model takes a label or a command such as "w+left". A model with
                both takes a dictionary of "action" and "camera", and one with neither takes None.
            prompt: A new prompt, which applies from this step on.
        """
        state = self._started()
        rows = self.action_reader.read(action, (), self.rows_per_step)
        state = state if prompt is None else replace(state, text=self._text(prompt))
        pictures, self._world = self._advance(state, {key: values[None] for key, values in rows.items()})
        return pictures[0]

    def fork(self) -> Self:
        """Return an independent copy that shares the weights and will draw the same noise."""
        other = copy.copy(self)
        other._world = self._world and self._world.repeated(1)
        return other

    def imagine(self, candidates: Any) -> np.ndarray:
        """Roll out N action sequences in one batch, and return uint8 [N,n·steps,h,w,3]. The simulator is unchanged.

        Each candidate gets the same frames as stepping a `fork` would give.

        Args:
            candidates: [N,steps,...], with each step's action as `step` takes it. Give each step one action to repeat,
                or `rows_per_chunk` rows. A short first step uses only the first `rows_per_step` of them.
        """
        state, reader = self._started(), self.action_reader
        rows = reader.read(candidates, ("candidates", "steps"), self.rows_per_chunk, "array of candidates")
        if not rows:
            raise UserError("This model was trained without actions, so there are no candidates to compare. Use step.")
        count, steps = next(iter(rows.values())).shape[:2]
        if not count or not steps:
            raise UserError(f"The array of candidates has {count} candidates of {steps} steps. Give at least one.")
        state, futures = state.repeated(count), []
        for step in range(steps):
            pictures, state = self._advance(state, {key: values[:, step] for key, values in rows.items()})
            futures.append(pictures)
        return np.concatenate(futures, axis=1)

    def _started(self) -> _EpisodeState:
        if self._world is None:
            raise UserError("The simulator has no picture to start from. Call reset first.")
        return self._world

    def _own_size(self, frames: np.ndarray) -> tuple[int, int]:
        height, width, stride = *frames.shape[1:3], self._codec.space_stride
        if height % stride or width % stride:
            raise UserError(
                f"The checkpoint does not record the size of its frames, and its VAE cannot take {height}×{width}. "
                "Give a picture of the size that it was trained on."
            )
        return height, width

    def _text(self, prompt: str | None) -> dict[str, Tensor]:
        if prompt is not None and not isinstance(prompt, str):
            raise UserError(f"The prompt is {type(prompt).__name__}; it must be text.")
        if prompt and not self.model.normalizer.inputs.text_dim:
            raise UserError("This model was trained without text, so a prompt would do nothing. Leave it out.")
        return self.model.embed([prompt]) if prompt else {}

    def _new_latents(self, state: _EpisodeState | None) -> int:
        """How many latents the next chunk generates. Before a reset, how many it would after a single frame."""
        chunking = self.model.chunking
        if state is None:
            return chunking.size_at(0) - 1 or chunking.size
        return chunking.size_at(state.sampler.position) - state.waiting.shape[1]

    def _advance(self, state: _EpisodeState, rows: Rows) -> tuple[np.ndarray, _EpisodeState]:
        """Advance each rollout by one step, given its action rows [B,rows,...]."""
        count = self._new_latents(state)
        each = [
            self.action_reader.controls({key: values[row] for key, values in rows.items()}, count, w2c)
            for row, w2c in enumerate(state.w2c)
        ]
        new = _stacked(each)
        controls = {key: np.concatenate([old, new[key][:, 1:]], axis=1) for key, old in state.waiting_controls.items()}
        latents, state = self._sample(replace(state, w2c=new["w2c"][:, -1]) if "w2c" in new else state, controls)
        return finite_uint8(state.decoder(latents[:, -count:])), state

    def _sample(self, state: _EpisodeState, controls: Rows) -> tuple[Tensor, _EpisodeState]:
        """Sample the next chunk. It begins with `state.waiting`, and `controls` begin with those latents' controls."""
        model, size = self.model, self.model.chunking.size_at(state.sampler.position)
        batch = {key: as_tensor(values[:, :size]).to(model.device) for key, values in controls.items()}
        batch |= {key: values.expand(len(state.waiting), *values.shape[1:]) for key, values in state.text.items()}
        batch["video"] = state.waiting.new_empty(()).expand(len(state.waiting), size, *state.waiting.shape[2:])
        normalized = model.normalizer.controls(batch)
        with autocast(model.device, self._low_precision):
            latents, sampler = self._sampler.step(state.sampler, state.waiting[:, :size], size, normalized)
        left = {key: values[:, size:] for key, values in controls.items()}
        return latents, replace(state, sampler=sampler, waiting=state.waiting[:, size:], waiting_controls=left)


def _low_precision(dtype: Any) -> torch.dtype | None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise UserError(f"dtype is {dtype!r}; choose from torch.float32, torch.bfloat16 and torch.float16.")
    return None if dtype == torch.float32 else dtype


def _stacked(rows: Sequence[Mapping[str, np.ndarray]]) -> Rows:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
