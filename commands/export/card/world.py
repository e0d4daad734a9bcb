"""A world model's card: what it is, how to step it, its data, its scores, its limits and its footage."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....callbacks.score_record import ScoreRecord
from ....lit_models.core.io.checkpoint import KEY, read_model_config
from ....lit_models.core.io.export_paths import is_hidden
from ....lit_models.world.batch import InputSpec
from ....lit_models.world.data.datasets import ActionLayout
from ....lit_models.world.data.origin import DataMetadata
from ....lit_models.world.data.prompts import RECORDED_TASKS
from ....lit_models.world.evaluation.verdict import NOISE_DB
from ....lit_models.world.rendering.renderer import gains_from_references
from ....lit_models.world.weights import bundle
from ..footage import describe_footage
from ..provenance import DatasetProvenance, provenance_of
from .markdown import bullets, code, codes, counted, fenced
from .scores import groups_of, scores_section
from .state import describe_state_scores
from .usage import WHERE, action_width, usage_program

TASK_CHARACTERS = 200
IDLE_MASK = "network.activity.is_idle"
FAILURES = {
    "psnr_repeat_first_frame": "was no better than repeating the first frame",
    "psnr_mean_picture": "was no better than showing the mean training picture",
    "psnr_wrong_controls": "did no better with the true controls than with wrong ones, so it may not follow yours",
}
"""What it means for a user if the model does not beat each baseline."""


def world_sections(folder: Path, export: Mapping[str, Any], record: ScoreRecord | None) -> list[str]:
    """Return the card's headings and paragraphs."""
    card = _WorldCard(folder, export)
    return [
        "# A video world model",
        card.introduction(),
        "## Use",
        *card.usage(),
        "## Data",
        *card.data(),
        *scores_section(record),
        *card.state(),
        *card.objects(),
        *card.reward(),
        "## Limits",
        bullets([*_measured_limits(record), *card.limits()]),
        "## Footage",
        describe_footage(folder),
        card.other_traces(),
    ]


class _WorldCard:
    def __init__(self, folder: Path, export: Mapping[str, Any]) -> None:
        self.folder = folder
        self.export = export
        self.origin = DataMetadata.from_dict(export[KEY]["origin"])
        self.inputs = InputSpec.from_dict(export[KEY]["inputs"])
        self.provenance = provenance_of(export)
        self.tasks = list(bundle.read_tasks(folder))
        vae_name = (self.origin.vae or {}).get("name")
        self.has_vae = vae_name is not None and not is_hidden(vae_name)

    def _inputs_of(self, dataset: str | None) -> InputSpec:
        if dataset is None:
            return self.inputs
        return ActionLayout.of(self.origin).sets[dataset]

    def _is_steered(self) -> bool:
        each = [self._inputs_of(dataset["dataset"]) for dataset in self.provenance["datasets"]]
        return any(inputs.has_actions or inputs.cameras for inputs in each)

    def introduction(self) -> str:
        if self._is_steered():
            text = "Given a camera's picture and the actions that follow, this model draws what the camera sees next."
        else:
            text = "Given a camera's picture, this model draws how the video goes on."
        network = self.export["hyper_parameters"]["network"]["class_path"]
        values = sum(tensor.numel() for key, tensor in self.export["state_dict"].items() if key.startswith("network."))
        updates = counted(self.export.get("global_step", 0), "update")
        text += f" Its network is {code(network)}, with {values:,} weights. It was exported by litloom after {updates}."
        if not network.startswith("litloom."):
            text += " That class is not a part of litloom, so you also need its module."
        settings = self.export["hyper_parameters"]
        if settings.get("sampling_method") == "consistency":
            steps = counted(settings["sampling_steps"], "step")
            text += f" Those updates distilled it from a slower model, and it samples in {steps}."
        return text

    def usage(self) -> list[str]:
        name = self.provenance["datasets"][0]["dataset"]
        origin = self.origin.of_dataset(name)
        own_tasks = origin.tasks or self.tasks
        task = next(iter(own_tasks), "Describe the task here.")
        program = usage_program(origin, self._inputs_of(name), self.has_vae, task, self._state_width())
        blocks = [WHERE, fenced("python", program)]
        if bundle.starts_file(self.folder, name).exists():
            playing = "litloom play --ckpt MODEL"
            if name is not None:
                playing += f" --dataset {name}"
            blocks.append(
                f"`sim.reset(sim.starts[0])` starts from a recorded episode instead, and {code(playing)} lets you try "
                "the model in a browser."
            )
        return blocks

    def data(self) -> list[str]:
        blocks = []
        if self.provenance["is_fine_tuned"]:
            blocks.append("Training started from another model's weights, whose data this card does not describe.")
        for dataset in self.provenance["datasets"]:
            name = dataset["dataset"]
            if name is not None:
                blocks.append(f"### The data set {code(name)}")
            origin = self.origin.of_dataset(name)
            blocks.append(bullets(_data_facts(dataset, origin, self._inputs_of(name))))
        return blocks

    def _state_width(self) -> int:
        folder = bundle.bundled_state_model(self.folder)
        if folder is None:
            return 0
        width, _ = read_model_config(folder)[KEY]["widths"]
        return width

    def state(self) -> list[str]:
        folder = bundle.bundled_state_model(self.folder)
        if folder is None:
            return []
        header = read_model_config(folder)[KEY]
        numbers = counted(self._state_width(), "number")
        if header["columns"]["state_keys"]:
            numbers += f", from {codes(header['columns']['state_keys'])}"
        use = (
            f"Give `reset` the robot's state as `state=` ({numbers}), and `observe` returns its prediction under "
            "`observation.state`. It is predicted from the actions alone, and does not react to the pictures."
        )
        record = ScoreRecord.read(folder)
        scores = "It is untested." if record is None else describe_state_scores(record.scores)
        if record is not None and record.on_validation:
            scores += " Those clips also chose the checkpoint, so the score is optimistic."
        return ["## The robot's state", f"{use} {scores}"]

    def objects(self) -> list[str]:
        folder = bundle.bundled_object_model(self.folder)
        if folder is None:
            return []
        record = ScoreRecord.read(folder)
        use = (
            "An episode that starts with a state runs in the object model, which moves and draws each rigid object. "
            "It then predicts the state too. The scores and the verdict above are those of the world model, which "
            "runs any other episode. `litloom evaluate` ranks policies in the object model."
        )
        return ["## The object model", use, "It is untested." if record is None else record.verdict]

    def reward(self) -> list[str]:
        folder = bundle.bundled_reward_model(self.folder)
        if folder is None:
            return []
        record = ScoreRecord.read(folder)
        use = (
            "It judges the simulator's pictures in `RobotEnv` and `litloom evaluate`, if it passed its test and no "
            "object model judges instead. It was scored on recorded pictures, and may do worse on generated ones."
        )
        return ["## The reward model", use, "It is untested." if record is None else record.verdict]

    def limits(self) -> list[str]:
        limits = []
        if self.origin.height and self.origin.width:
            size = f"{self.origin.height}×{self.origin.width}"
            limits.append(f"It predicts pictures of {size} pixels, and so knows nothing of finer detail.")
        limits += self._limits_of_drawing()
        limits.append("It knows only the cameras and the kinds of scene in its data. It will draw others wrongly.")
        if self._is_steered():
            limits.append("It has seen only the recorded actions. Others may give a plausible picture that is wrong.")
            limits += self._limits_of_idle_actions()
        else:
            limits.append("Its data had no actions, so it cannot be steered by any, and only guesses what comes next.")
        limits.append("It must guess whatever the first picture does not show, and its errors build up step by step.")
        limits.append("What succeeds in its pictures may fail, or be unsafe, in the real world.")
        if not self.has_vae:
            limits.append("The export lacks its VAE. It draws nothing until you give the one that encoded its data.")
        if self.inputs.text_dim:
            limits.append("The export holds no text encoder, which every prompt needs that is not one of its tasks.")
        return limits

    def _limits_of_idle_actions(self) -> list[str]:
        is_idle = self.export["state_dict"].get(IDLE_MASK)
        if is_idle is None or not is_idle.any():
            return []
        width = action_width(self.origin, self.inputs)
        names = self.origin.action_names or [f"action[{number}]" for number in range(width)]
        idle = [name for name, flag in zip(names, is_idle[-width:].tolist(), strict=True) if flag]
        return [f"It reads only the changes of {codes(idle)}, which hardly moved in any episode, and not their values."]

    def _limits_of_drawing(self) -> list[str]:
        for dataset in self.provenance["datasets"]:
            name = dataset["dataset"]
            origin = self.origin.of_dataset(name)
            if bundle.references_file(self.folder, name).exists():
                return ["The fine detail of `observe` is copied from training frames, and is not predicted."]
            if any(gains_from_references(origin, size) for size in origin.camera_sizes or ()):
                return ["The export holds no reference frames, so `observe` draws whatever moves blurred."]
        return []

    def other_traces(self) -> str:
        """Say what the export reveals of its data besides footage."""
        text = (
            "The weights may reproduce scenes that they were trained on. `config.json` holds what litloom recorded "
            "of the data, such as the range of its actions and a hash of each episode."
        )
        if self.tasks:
            text += f" `{bundle.TASKS_FILE}` holds the text and the embedding of {counted(len(self.tasks), 'task')}."
        return text


def _data_facts(dataset: DatasetProvenance, origin: DataMetadata, inputs: InputSpec) -> list[str]:
    facts = [f"**Source:** {_source(dataset['hub_name'], origin)}."]
    if dataset["trained_on"] or dataset["held_out"]:
        facts.append(f"**Episodes:** {_episodes(dataset['trained_on'], dataset['held_out'])}.")
    if origin.views:
        facts.append(f"**Cameras:** {_cameras(origin.views, origin.camera_sizes)}.")
    if origin.height and origin.width:
        size = f"{origin.height} pixels high and {origin.width} wide"
        facts.append(f"**The model's picture:** {size}{_whose_picture(origin)}.")
    if origin.fps:
        facts.append(f"**Rate:** {origin.fps:.4g} frames a second, of which the model draws {origin.picture_fps:.3g}.")
    facts.append(f"**Actions:** {_actions(origin, inputs)}.")
    if inputs.cameras:
        facts.append('**Camera poses:** each frame has one, and a command such as `"w+left"` moves the camera.')
    if inputs.features:
        facts.append(f"**Further signals:** {codes(feature.name for feature in inputs.features)}.")
    tasks = [textwrap.shorten(task, TASK_CHARACTERS) for task in origin.tasks or () if task]
    if inputs.text_dim and tasks:
        facts.append(f"**Tasks** include {codes(tasks[:RECORDED_TASKS])}.")
    return facts


def _cameras(views: list[str], sizes: list[list[int]] | None) -> str:
    if sizes is None:
        return codes(views)
    return ", ".join(f"{code(view)} ({height}×{width})" for view, (height, width) in zip(views, sizes, strict=True))


def _whose_picture(origin: DataMetadata) -> str:
    if origin.cameras.count == 1:
        return ""
    if origin.cameras.kind == "separate":
        return ", for each camera. `step` returns them side by side"
    return ", in which each camera has a quarter"


def _source(hub_name: str | None, origin: DataMetadata) -> str:
    if hub_name is not None:
        return f"[{code(hub_name)}](https://huggingface.co/datasets/{hub_name}) on the Hugging Face Hub"
    if origin.mode is None:
        return "a data loader of the author's own, of which litloom knows only the shapes"
    if origin.dataset_root is None and (origin.views or origin.cache is None):
        return "litloom's built-in synthetic rooms"
    return "local files, which the export does not name"


def _episodes(trained_on: int, held_out: int) -> str:
    if not trained_on:
        return f"{held_out:,} in all. The model trained on the beginning of one, and the rest was held out"
    return f"{trained_on:,} trained on, and {held_out:,} held out for validation or testing"


def _actions(origin: DataMetadata, inputs: InputSpec) -> str:
    width = action_width(origin, inputs)
    if width:
        text = f"each is {counted(width, 'number')}"
    elif inputs.action_labels:
        text = "each is a label, a whole number"
    else:
        return "none"
    if origin.action_keys:
        text += f", from {codes(origin.action_keys)}"
    if width and origin.action_names:
        text += f". In order, they are {codes(origin.action_names)}"
    return text


def _measured_limits(record: ScoreRecord | None) -> list[str]:
    if record is None or not record.verdict:
        return ["Nothing has measured whether its pictures are better than a frozen frame."]
    scores = record.scores
    limits = []
    groups = groups_of(scores)
    for baseline, failure in FAILURES.items():
        failed = [prefix for prefix in groups if _fails_to_beat(scores, prefix, baseline)]
        if "" in failed:
            limits.append(f"**In the test it {failure}.**")
        elif failed:
            limits.append(f"**In the test of {codes(prefix.removesuffix('/') for prefix in failed)} it {failure}.**")
    horizons = [seconds for key, seconds in scores.items() if key.rpartition("/")[2] == "horizon_seconds"]
    if horizons:
        limits.append(f"The scores cover at most {max(horizons):.3g} s, and say nothing of longer rollouts.")
    return limits


def _fails_to_beat(scores: Mapping[str, Any], prefix: str, baseline: str) -> bool:
    ours = scores[f"{prefix}psnr"]
    theirs = scores.get(f"{prefix}{baseline}")
    return ours is not None and theirs is not None and ours < theirs + NOISE_DB
