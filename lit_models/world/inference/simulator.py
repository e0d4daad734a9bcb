"""A trained world model that is stepped like a simulator: it takes frames and raw actions, and returns frames."""

import copy
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ...core.devices import default_device
from ...core.errors import UserError, require_at_least, warn
from ...objects import ObjectModel, ObjectWorlds
from ...reward import RewardModel
from ...state import StateModel
from ..data.origin import DataMetadata
from ..data.prompts import default_prompt
from ..rendering.images import size_of
from ..rendering.renderer import Renderer, checked_size, split_cameras
from ..weights.bundle import Start, export_folder, read_references, read_starts
from .actions import ActionReader
from .batch_size import default_batch_size
from .clips import ClipGenerator
from .companions import bundled_models, require_same_cameras, require_same_robot, require_same_scene
from .decoding import Decoding
from .episodes import EpisodeState, EpisodeStepper, Rows
from .feature_values import read_features
from .object_episodes import roll_out, start_objects
from .pictures import encode, finite_uint8, own_size, picture_size, preprocess_frames, read_frames, require_every_camera
from .robot_state import STATE_KEY, RobotState, without_state

if TYPE_CHECKING:
    from ..module import WorldModel


class Simulator:
    """Steps a world model one chunk at a time. It resizes and encodes frames, aligns actions, and decodes the output.

    Args:
        model: A trained `WorldModel`, on the device where it should run.
        steps: Denoising steps for each chunk, by default the model's `sampling_steps`.
        guidance: The scale of classifier-free guidance, by default the model's.
        dtype: bfloat16 or float16 runs the network in mixed precision. The stored weights and the VAE are unchanged.
        dataset: For a model that was trained on several data sets, the name of the one whose robot to simulate.
        state_model: A trained `StateModel` of the same robot, which predicts its state. It is moved to the CPU.
        object_model: A trained `ObjectModel` of the same robot and camera, beside a `state_model`. It runs every
            episode that `reset` gives a state, in place of the world model. It is moved to the CPU.
        reward_model: A trained `RewardModel` of the same cameras, which judges the pictures in `RobotEnv` and
            `litloom evaluate`, unless an object model judges. It is moved to the CPU.

    Attributes:
        starts: The beginnings of a few recorded episodes, if loaded from an export that holds footage. Each has a
            first frame `picture`, the raw `actions` that followed it, a `prompt`, an `episode` index, the
            `cameras`' first pictures at their own size, and the robot's `state` if the model has one.
        renderer: What `observe` draws with. Its `render(frame)` draws any frame of `step` or `imagine` since the
            last `reset`.
        export: The export's folder, if the model was loaded from one.
    """

    def __init__(
        self,
        model: "WorldModel",
        steps: int | None = None,
        guidance: float | None = None,
        dtype: torch.dtype | None = None,
        dataset: str | None = None,
        state_model: StateModel | None = None,
        object_model: ObjectModel | None = None,
        reward_model: RewardModel | None = None,
    ) -> None:
        from ..module import WorldModel  # `WorldModel` imports this file, to evaluate itself.

        if not isinstance(model, WorldModel):
            raise UserError(f"The model is {type(model).__name__}. For a path, use Simulator.from_pretrained.")
        self._low_precision = _low_precision(dtype)
        model.record_seen_inputs()
        model = model.for_dataset(dataset)
        self.model = model.eval()
        self._sampler = model.sampler(steps, guidance)
        self._codec = model.codec("vae= (--vae)")
        self.action_reader = ActionReader(model.normalizer, model.origin)
        self._stepper = EpisodeStepper(model, self._sampler, self.action_reader, self._low_precision)
        if state_model is not None:
            require_same_robot(state_model, model.origin, self.action_reader.width)
            state_model = state_model.cpu()
        self.state_model = state_model
        if object_model is not None:
            require_same_scene(object_model, state_model, model.origin)
            object_model = object_model.cpu().eval()
        self.object_model = object_model
        if reward_model is not None:
            require_same_cameras(reward_model, model.origin)
            reward_model = reward_model.cpu().eval()
        self.reward_model = reward_model
        self._objects: ObjectWorlds | None = None
        self._robot_state: RobotState | None = None
        self.starts: list[Start] = []
        self.export: Path | None = None
        self._size = picture_size(model.origin, self._codec)
        self._world: EpisodeState | None = None
        self._frame: np.ndarray | None = None
        self.renderer = Renderer.of(model.origin, {})
        self._has_warned_of_repeats = False
        self._has_warned_of_references = False

    @classmethod
    def from_pretrained(
        cls,
        path: str | Path,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        vae: str | Path | None = None,
        text_encoder: str | Path | None = None,
        tokenizer: str | Path | None = None,
        dataset: str | None = None,
    ) -> Self:
        """Load a checkpoint, an export or its Hub name to the device, with a transformer's blocks stored in `dtype`.

        The default device is that of `litloom rollout`: CUDA if it is available, and otherwise the CPU.
        `vae`, `text_encoder` and `tokenizer` give the paths of those components, if they have moved since training.
        """
        from .loading import load_for_sampling

        if device is None:
            device = default_device()
        model, checkpoint = load_for_sampling(path, device, _low_precision(dtype), dataset)
        moved = {"vae": vae, "text_encoder": text_encoder, "tokenizer": tokenizer}
        model.hparams.update({key: value for key, value in moved.items() if value is not None})
        export = export_folder(checkpoint)
        simulator = cls(model, steps, guidance, dtype, **bundled_models(export))
        simulator.export = export
        simulator.starts = read_starts(simulator.export, model.origin.dataset_name)
        references = read_references(simulator.export, model.origin.dataset_name)
        simulator.renderer = Renderer.of(model.origin, references)
        return simulator

    @property
    def _origin(self) -> DataMetadata:
        return self.model.origin

    @property
    def fps(self) -> float:
        """The frame rate of the generated video."""
        return self._origin.picture_fps

    @property
    def rows_per_second(self) -> float:
        """The rate of the actions, which is the data set's frame rate."""
        return self.fps * self.rows_per_chunk / self.pictures_per_chunk

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of the frames, which hold all the cameras.

        If the checkpoint lacks them, this is None and frames are not resized.
        """
        return self._size

    @property
    def rows_per_step(self) -> int:
        """The number of action rows that the next `step` takes, one for each video frame of the data set.

        A model that trained on your own loader takes one row for each latent frame, as its batches had.
        """
        if self._objects is not None:
            return self.rows_per_chunk
        return self._stepper.new_latents(self._world) * self._origin.rows_per_latent

    @property
    def rows_per_chunk(self) -> int:
        """The number of action rows in a full chunk. Only the first step of some models takes fewer."""
        return self.model.chunking.size * self._origin.rows_per_latent

    @property
    def pictures_per_chunk(self) -> int:
        """The number of frames that a step returns for a full chunk."""
        return self.model.chunking.size * self._origin.time_stride

    @property
    def runs_objects(self) -> bool:
        """Whether the object model runs the present episode."""
        return self._objects is not None

    @property
    def features(self) -> dict[str, np.ndarray]:
        """The model's `features` in the latest frame, in their units: as given to `reset`, and then as predicted."""
        return {name: values[0].float().cpu().numpy().copy() for name, values in self._started().features.items()}

    def reset(
        self,
        frames: Any,
        actions: Any = None,
        prompt: str | None = None,
        seed: int = 0,
        features: Mapping[str, Any] | None = None,
        state: Any = None,
    ) -> np.ndarray:
        """Start an episode from a camera frame, and return that frame as the model sees it: uint8 [h,w,3].

        Args:
            frames: A uint8 frame [H,W,3] of any size, or for several cameras a dictionary of frames by camera name.
                Consecutive frames [T,H,W,3] at the data set's frame rate also show the model how things are moving. An
                item of `starts` supplies a frame, a prompt and a state, and what `observe` returns a frame and a state.
            actions: With several frames, the rows of actions between them: T − 1 for a data set.
            prompt: The prompt, for a model that takes text. The default is the empty prompt if the model trained with
                that, or else its only task. Any other model needs a prompt.
            seed: The seed of the noise in all later steps.
            features: For a model with `features`, the value of each by its name. With several frames, give one value
                for each latent frame.
            state: The robot's state [S] at the last frame, in the data set's units, or [T,S] with one for each frame.
                `observe` returns its prediction. Without one, `observe` returns only the cameras.
        """
        origin = self._origin
        model = self.model
        stride = self._origin.frames_per_latent
        full_size = None
        is_recorded = isinstance(frames, Start)
        if isinstance(frames, Start):
            if prompt is None:
                prompt = frames.prompt
            full_size = frames.cameras
            own_state = None if self.state_model is None else frames.state
            frames = frames.picture
        else:
            frames, own_state = without_state(frames)
        if state is None:
            state = own_state
        if not isinstance(seed, int | np.integer):
            raise UserError(f"The seed is {seed!r}; it must be a whole number.")
        cameras = read_frames(frames, origin.camera_names)
        latents, extra = divmod(len(cameras[0]) - 1, stride)
        if extra:
            raise UserError(
                f"This model takes 1 + a multiple of {stride} frames, not {len(cameras[0])}. "
                f"Leave out the first {extra}, and their actions."
            )
        is_empty = isinstance(actions, Sized) and len(actions) == 0
        if latents == 0 and actions is not None and not is_empty:
            raise UserError("A single frame has no actions before it. Give the actions to step, and a seed as seed=.")
        reader = self.action_reader
        count = latents * origin.rows_per_latent
        if latents:
            rows = reader.read(actions, (), count, "array of given actions")
        else:
            rows = reader.no_rows()
        controls = reader.controls(rows, latents, np.eye(4))
        robot_state = None
        if state is not None:
            robot_state = RobotState.start(self.state_model, state, len(cameras[0]), rows.get("action"))
        if prompt is None:
            prompt = default_prompt(model, "prompt=")
        text = self._text(prompt)

        video, pictures = self.encode([camera[:: origin.frame_stride or 1] for camera in cameras])
        given = {"video": video, **read_features(features, model.normalizer, video)}
        shown, decoder = self.decoding.start(video, pictures[-1:])
        frame = finite_uint8(shown[0, -1])
        if full_size is not None:
            cameras = read_frames(full_size, origin.camera_names)
        self._objects = start_objects(self.object_model, cameras[0][-1], robot_state, is_recorded)
        self._world = self._stepper.start(given, controls, text, decoder, int(seed))
        self._robot_state = robot_state
        self._frame = frame.copy()
        self.renderer = self.renderer.starting_from(self._last_pictures(cameras), frame)
        return frame

    def _roll_out_objects(self, worlds: ObjectWorlds, rows: np.ndarray) -> tuple[np.ndarray, ObjectWorlds]:
        assert self._frame is not None
        return roll_out(worlds, rows, self.rows_per_chunk // self.pictures_per_chunk, size_of(self._frame))

    def _last_pictures(self, cameras: list[np.ndarray]) -> list[np.ndarray]:
        """Return each camera's last picture. One array may hold all the cameras, laid out as in the model's frames."""
        if len(cameras) == self._origin.cameras.count:
            return [frames[-1] for frames in cameras]
        return split_cameras(cameras[0][-1], self._origin.cameras)

    def step(self, action: Any = None, prompt: str | None = None) -> np.ndarray:
        """Advance by one chunk, and return its frames in order: uint8 [n,h,w,3].

        Args:
            action: The next `rows_per_step` raw actions of the data set, [rows_per_step,A]. Row t is the action taken
                after frame t is seen. One action [A] is held for all of those rows. A camera model takes labels or
                commands such as "w+left". A model with both takes a dictionary of "action" and "camera", and one with
                neither takes None.
            prompt: A new prompt, which applies from this step on.
        """
        state = self._started()
        rows = self.action_reader.read(action, (), self.rows_per_step)
        if prompt is not None:
            state = replace(state, text=self._text(prompt))
        rows = {key: values[None] for key, values in rows.items()}
        if self._objects is not None:
            pictures, self._objects = self._roll_out_objects(self._objects, rows["action"])
        else:
            pictures, self._world = self._stepper.advance(state, rows, self._stepper.new_latents(state))
            if self._robot_state is not None:
                self._robot_state = self._robot_state.after(rows["action"][0])
        self._frame = pictures[0, -1].copy()
        return pictures[0]

    def observe(self, size: tuple[int, int] | None = None) -> dict[str, np.ndarray]:
        """Return each camera's picture of the latest frame, as uint8 [H,W,3] under the data set's key for it.

        If `reset` had a state, its prediction at that frame is under "observation.state", as float32 [S].
        Looking changes nothing, so the future and its pictures are the same however often you look.

        Args:
            size: The pictures' height and width. By default each camera has its own size in the data set.
        """
        self._started()
        assert self._frame is not None
        if self._objects is not None:
            (view,) = self._origin.camera_names
            pictures = self._objects.pictures(None if size is None else checked_size(size))
            return {view: pictures[0], STATE_KEY: self._objects.states[0]}
        observation = self.renderer.render(self._frame, size).pictures
        self.warn_if_without_references(self.renderer, self._frame, size)
        if self._robot_state is not None:
            observation[STATE_KEY] = self._robot_state.values
        return observation

    def warn_if_without_references(
        self, renderer: Renderer, frame: np.ndarray, size: tuple[int, int] | None = None
    ) -> None:
        """Say once what the pictures lack, if reference frames would make them sharper."""
        if self._has_warned_of_references or not renderer.lacks_references(frame, size):
            return
        self._has_warned_of_references = True
        warn(
            "This model has no reference frames, so most of what moves is only enlarged, and looks blurred. An export "
            "has them if it is made from the checkpoint with `litloom export --footage`, where the data set is."
        )

    def fork(self) -> Self:
        """Return an independent copy that shares the weights and will draw the same noise."""
        other = copy.copy(self)
        if self._world is not None:
            other._world = self._world.repeated(1)
        return other

    def imagine(self, candidates: Any = None, *, rows: Any = None, batch_size: int | None = None) -> np.ndarray:
        """Roll out N action sequences, and return their frames, uint8 [N,n,h,w,3]. The simulator is unchanged.

        Give either `rows` or `candidates`. Over whole steps, a sequence gets the frames that stepping a `fork` would.

        Args:
            candidates: [N,steps,...], with each step's action as `step` takes it: `rows_per_chunk` rows, or one action
                that is held for the whole step. A short first step uses only the first `rows_per_step` rows.
            rows: Raw actions [N,T,A] or camera commands [N,T], at the data set's rate, or a dictionary of both. They
                need not fill the last step. Rows that do not fill a latent frame lead to no frame.
            batch_size: How many sequences run at once. It changes only rounding. The default is at most 64, and fewer
                if their memory is estimated at more than 8 GiB.
        """
        state = self._started()
        reader = self.action_reader
        require_at_least(1, batch_size=batch_size)
        if not reader.width and not reader.commands:
            raise UserError("This model was trained without actions, so there are no candidates to compare. Use step.")
        if (candidates is None) == (rows is None):
            raise UserError("Give imagine either rows=, at the data set's rate, or candidates, by step.")
        if rows is None:
            rows = self._rows_of_steps(candidates)
        else:
            rows = reader.read_sequences(rows, "array of rows")
        some_rows = next(iter(rows.values()))
        total, length = some_rows.shape[:2]
        latents, extra = divmod(length, reader.stride)
        if not total or not latents:
            raise UserError(
                f"There are {total} candidates of {length} rows. Give at least one, of {reader.stride} rows."
            )
        if extra > 1:  # One extra row is normal: no frame follows an episode's last action.
            warn(f"Left out the last {extra} rows: a latent frame takes {reader.stride}.")

        if self._objects is not None:
            copies = ObjectWorlds.joined([self._objects] * total)
            imagined, _ = self._roll_out_objects(copies, rows["action"][:, : latents * reader.stride])
            return imagined
        if batch_size is None:
            frames = state.sampler.position + state.waiting_frames + latents
            batch_size = default_batch_size(
                self.model,
                state.waiting["video"],
                self._codec.space_stride,
                frames,
                self._sampler.guidance.scale,
                self._low_precision,
            )
        futures = []
        for first in range(0, total, batch_size):
            own = {key: values[first : first + batch_size] for key, values in rows.items()}
            futures.append(self._stepper.roll_out(state.repeated(min(batch_size, total - first)), own, latents))
        return np.concatenate(futures)

    @property
    def clips(self) -> ClipGenerator:
        return ClipGenerator(self.model, self._sampler, self.decoding, self._low_precision)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self._codec, self._origin, self.model.options.keep_detail)

    def encode(self, cameras: list[np.ndarray], tiled: bool = False) -> tuple[Tensor, Tensor]:
        """Return the latents [1,t,C,h,w] of each camera's uint8 frames [T,H,W,3], and the VAE's input [T,3,H,W].

        With `tiled`, one array holds all the cameras, laid out as in the model's own frames, at any size.
        """
        size = self._size or own_size(cameras[0], self._codec)
        if not tiled:
            require_every_camera(cameras, self._origin, size)
        pictures = preprocess_frames(cameras, self._origin.cameras, size).to(self.model.device)
        return encode(self._codec, pictures, self._origin.causal), pictures

    def _rows_of_steps(self, candidates: Any) -> Rows:
        """Convert candidates [N,steps,...] to rows [N,T,...]."""
        name = "array of candidates"
        count = self.rows_per_chunk
        by_step = self.action_reader.read(candidates, ("candidates", "steps"), count, name)
        if count > 1 and not self._has_warned_of_repeats and self.action_reader.lacks_row_axis(candidates):
            self._has_warned_of_repeats = True
            warn(
                f"imagine holds each of these actions for a step of {count} rows. If they are rows at the data set's "
                "rate, call imagine(rows=...). To hold them without this warning, give candidates[:, :, None]."
            )
        rows = {}
        for key, values in by_step.items():
            total, steps = values.shape[:2]
            flat = values.reshape(total, steps * count, *values.shape[3:])
            rows[key] = np.concatenate([flat[:, : self.rows_per_step], flat[:, count:]], axis=1)
        return rows

    def _started(self) -> EpisodeState:
        if self._world is None:
            raise UserError("The simulator has no picture to start from. Call reset first.")
        return self._world

    def _text(self, prompt: str | None) -> dict[str, Tensor]:
        if prompt is not None and not isinstance(prompt, str):
            raise UserError(f"The prompt is {type(prompt).__name__}; it must be text.")
        if prompt and not self.model.normalizer.inputs.text_dim:
            raise UserError("This model was trained without text, so a prompt would do nothing. Leave it out.")
        if not prompt:
            return {}
        return self.model.embed([prompt])


def _low_precision(dtype: Any) -> torch.dtype | None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise UserError(f"dtype is {dtype!r}; choose from torch.float32, torch.bfloat16 and torch.float16.")
    if dtype == torch.float32:
        return None
    return dtype
