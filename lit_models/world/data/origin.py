"""Where a world model's training data came from, and what its numbers mean."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, TypedDict

from ...core.errors import UserError
from ...encoding import CameraLayout, LayoutName
from ..geometry.cameras import Steps

DEFAULT_FPS = 16.0
UNNAMED_CAMERA = "image"
SAME_RATE_TOLERANCE = 0.1
_OTHER_DATA = "Use data like the model's, or start a new run with init_from."
_MEANING = ("mode", "height", "width", "views", "action_keys", "frame_stride")
"""The latent cache's settings that must match between a trained model and its data."""
_PLACES = ("cache", "dataset_root")


class EncoderRecord(TypedDict, total=False):
    """A frozen encoder as a latent cache's header records it. The fingerprint is None for a third-party cache."""

    name: str
    fingerprint: str | None
    time_stride: int
    space_stride: int


class TextRecord(TypedDict, total=False):
    text_encoder: EncoderRecord
    tokenizer: EncoderRecord
    max_text_tokens: int | None


def listed_datasets(datasets: Mapping[str, Any] | None) -> str:
    if not datasets:
        return "a single cache"
    return f"[{', '.join(datasets)}]"


@dataclass(frozen=True)
class DataMetadata:
    """What a checkpoint records about its training data. Unknown fields are None, as with a user's own loader.

    Attributes:
        cache: The latent cache's folder. It is also None for the built-in room data.
        dataset_root: The data set that the cache was made from.
        built_in: `rooms` for the built-in data that has a new room in each episode.
        mode: Whether the VAE encoded each frame alone, or each episode causally.
        height: The height of the frames that were encoded.
        width: The width of the frames that were encoded. In the `separate` layout it is each camera's.
        grid: A latent's height and width.
        views: The names of the cameras.
        layout: `separate` if there are several cameras and each was encoded alone. None is the composite.
        camera_sizes: Each camera's own height and width in the data set, in the order of `views`.
        fps: The data set's frame rate.
        frame_stride: The model sees every n-th frame of the data set.
        vae: The VAE that made the latents.
        text: The encoder and the tokenizer that made the text embeddings.
        episodes: How many episodes the cache has.
        trained_on: The episodes that were used in full for training.
        held_out: The evaluation episodes: those for testing, and then those for validation.
        action_keys: The data set's columns that make an action.
        action_names: The data set's name for each dimension, which an export records.
        action_low: The minimum of each action dimension in the training episodes, for one row of the data set.
        action_high: The maximum of each action dimension.
        action_travel: How far each action dimension ranges within one training episode, as the median over episodes.
        labels: The action labels that occur in the training episodes.
        pose_steps: The camera's typical move and turn in a latent frame.
        intrinsic: The first training episode's camera intrinsics, divided by the image width and height.
        sized_by: The name of the initial weights that determined the network's sizes.
        datasets: For a model of several data sets, each one's own record and `inputs`, by name. The other fields then
            hold only what the data sets have in common.
        dataset_name: The name of the data set, if this is one of the records in `datasets`.
        own_mode: The `mode` of latents from a user's own loader. If it is not known, they are taken to be causal.
        tasks: A few of the training tasks' texts, sorted. The empty text stands for clips that had no text.
        other: Whatever else the cache's header or the checkpoint holds.
    """

    cache: str | None = None
    dataset_root: str | None = None
    built_in: str | None = None
    mode: Literal["frames", "clip"] | None = None
    height: int | None = None
    width: int | None = None
    grid: list[int] | None = None
    views: list[str] | None = None
    layout: LayoutName | None = None
    camera_sizes: list[list[int]] | None = None
    fps: float | None = None
    frame_stride: int | None = None
    vae: EncoderRecord | None = None
    text: TextRecord | None = None
    episodes: int | None = None
    trained_on: list[int] | None = None
    held_out: list[int] | None = None
    action_keys: list[str] | None = None
    action_names: list[str] | None = None
    action_low: list[float] | None = None
    action_high: list[float] | None = None
    action_travel: list[float] | None = None
    labels: list[int] | None = None
    pose_steps: list[float] | None = None
    intrinsic: list[list[float]] | None = None
    sized_by: str | None = None
    datasets: dict[str, dict[str, Any]] | None = None
    dataset_name: str | None = None
    own_mode: Literal["frames", "clip"] | None = None
    tasks: list[str] | None = None
    other: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        names = {entry.name for entry in fields(cls)} - {"other"}
        known = {key: value for key, value in stored.items() if key in names}
        return cls(**known, other={key: value for key, value in stored.items() if key not in names})

    def to_dict(self) -> dict[str, Any]:
        """Return the known fields as plain data. For built-in data, the paths are kept as an explicit None."""
        stored = dict(self.other)
        for key, value in vars(self).items():
            is_place = key in _PLACES and self.mode is not None
            if key != "other" and (value is not None or is_place):
                stored[key] = value
        return stored

    def updated(self, newer: "DataMetadata") -> Self:
        """Return this record with each field that is known in `newer` overwritten."""
        return self.from_dict(self.to_dict() | newer.to_dict())

    def of_dataset(self, name: str | None) -> Self:
        """Return the record of one data set. A model with a single data set needs no name."""
        names = list(self.datasets or ())
        if name in (None, self.dataset_name) and not names:
            return self
        if not names:
            raise UserError(f"The model was trained on one data set, which has no name. Leave out dataset {name}.")
        if name is None and len(names) == 1:
            name = names[0]
        if name not in names:
            lacks = "several data sets" if name is None else f"no data set {name}"
            raise UserError(f"The model has {lacks}. Choose a dataset (--dataset) from: {', '.join(names)}.")
        return replace(self.from_dict((self.datasets or {})[name]), dataset_name=name, vae=self.vae, text=self.text)

    def with_vae_at(self, name: str) -> Self:
        return replace(self, vae={**(self.vae or EncoderRecord()), "name": name})

    def with_strides(self, name: str, time_stride: int, space_stride: int) -> Self:
        """Record the strides of the VAE, and its name if there is none yet."""
        record: EncoderRecord = {"name": name, **(self.vae or EncoderRecord())}
        return replace(self, vae={**record, "time_stride": time_stride, "space_stride": space_stride})

    def with_latent_mode(self, mode: Literal["frames", "clip"] | None) -> Self:
        """Record the `latent_mode` that a user gave, which must agree with a cache's own mode."""
        if mode is None:
            return self
        if self.mode not in (None, mode):
            raise UserError(f"latent_mode is {mode}, and the cache has mode {self.mode}. Leave latent_mode out.")
        return replace(self, own_mode=mode)

    def with_dataset(self, dataset: str | None, **changes: Any) -> Self:
        """Change fields of one data set's record. A model with a single data set gives no name."""
        if dataset is None or self.datasets is None:
            return replace(self, **changes)
        return replace(self, datasets=self.datasets | {dataset: self.datasets[dataset] | changes})

    @property
    def causal(self) -> bool:
        """Whether a latent depends on the frames before it."""
        return (self.mode or self.own_mode) != "frames"

    @property
    def time_stride(self) -> int:
        """The number of decoded frames for each latent after the first."""
        if self.causal and self.vae:
            return self.vae.get("time_stride", 1)
        return 1

    @property
    def frames_per_latent(self) -> int:
        """The data set's video frames for each latent after the first."""
        return self.time_stride * (self.frame_stride or 1)

    @property
    def rows_per_latent(self) -> int:
        """The rows of actions for each latent after the first. A user's own loader has one, whatever the VAE."""
        if self.mode is None:
            return 1
        return self.frames_per_latent

    @property
    def camera_names(self) -> list[str]:
        """The keys of the cameras' pictures. Data that names no camera has one, called `image`."""
        return self.views or [UNNAMED_CAMERA]

    @property
    def cameras(self) -> CameraLayout:
        """Where each of the `views` lies in the model's picture."""
        if not self.views:
            return CameraLayout()
        return CameraLayout(len(self.views), self.layout or "composite")

    @property
    def picture_fps(self) -> float:
        """The frame rate of the decoded video."""
        return (self.fps or DEFAULT_FPS) / (self.frame_stride or 1)

    @property
    def steps(self) -> Steps:
        if not self.pose_steps:
            return Steps()
        return Steps(*self.pose_steps)

    def pictures(self, latents: int) -> int:
        """Return the number of frames that this many latents decode to."""
        return 1 + (latents - 1) * self.time_stride

    def require_same_datasets(self, data: "DataMetadata") -> None:
        ours = self.datasets or {}
        theirs = data.datasets or {}
        if self.mode is None or data.mode is None:
            return
        if ours.keys() != theirs.keys():
            names = f"{listed_datasets(ours)} and {listed_datasets(theirs)}"
            raise UserError(
                f"The model and the data differ in their data sets: {names}. Give path the model's, under their "
                "names, as in {name: folder, other: folder}."
            )
        for name in ours:
            try:
                self.from_dict(ours[name]).require_compatible(self.from_dict(theirs[name]))
            except UserError as error:
                raise UserError(f"Data set {name}: {error}") from error
            if ours[name]["inputs"] != theirs[name]["inputs"]:
                raise UserError(f"Data set {name} has actions of another shape than the model's. Use its own cache.")

    def require_same_layout(self, data: "DataMetadata") -> None:
        """Refuse data whose latents divide their channels among the cameras in another way than the model's."""
        if not self.views or not data.views or self.cameras.separate_views == data.cameras.separate_views:
            return
        raise UserError(
            f"The model and the data differ in their cameras' layout: {self._describe_layout()}, and "
            f"{data._describe_layout()}. Use a cache with the model's --views and --layout, or train a new model."
        )

    def _describe_layout(self) -> str:
        names = ",".join(self.views or ())
        if self.cameras.count == 1:
            return f"{names} alone"
        return f"{names} in the {self.cameras.kind} layout"

    def require_compatible(self, data: "DataMetadata", remedy: str = _OTHER_DATA) -> None:
        """Refuse data whose pictures, actions, latents or text are of another kind than the model's."""
        self.require_same_layout(data)
        for key in _MEANING:
            ours = vars(self)[key]
            theirs = vars(data)[key]
            if None not in (ours, theirs) and ours != theirs:
                raise UserError(f"The model and the data differ in {key}: {ours} and {theirs}. {remedy}")
        if self.fps and data.fps and not math.isclose(self.fps, data.fps, rel_tol=SAME_RATE_TOLERANCE):
            raise UserError(f"The model and the data differ in fps: {self.fps:.4g} and {data.fps:.4g}. {remedy}")
        for kind, ours in self._encoders().items():
            theirs = data._encoders()[kind]
            prints = {record.get("fingerprint") for record in (ours, theirs)}
            if None not in prints and len(prints) > 1:
                cause = f"{ours['name']} and {theirs['name']} have different fingerprints"
                if ours["name"] == theirs["name"]:
                    cause = f"{ours['name']} has changed since the model was trained"
                raise UserError(
                    f"The model belongs to another {kind}: {cause}. Use the {kind} that it was trained with, and a "
                    "cache made by that, or start a new run."
                )

    def _encoders(self) -> dict[str, EncoderRecord]:
        text = self.text or {}
        return {
            "VAE": self.vae or {},
            "text encoder": text.get("text_encoder", {}),
            "tokenizer": text.get("tokenizer", {}),
        }
