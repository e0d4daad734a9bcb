"""The demo's folder: which of its stages still follow from the inputs, and setting aside those that do not.

Nothing is ever deleted. What is out of date moves to `previous/<number>/`, with any files that the user put in it.
"""

import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from ...callbacks.score_record import ScoreRecord
from ...datamodules import LatentDataModule
from ...datamodules.encoding.cache import Cache
from ...datamodules.encoding.records import EpisodeRecords
from ...datamodules.encoding.staleness import Differences, compare
from ...datamodules.formats.text_files import read_object
from ...datamodules.sources import is_lerobot, open_source
from ...datamodules.sources.choosing import require_views
from ...lit_models import VideoVAE, WorldModel
from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import CHECKSUMS_KEY, KEY, fingerprint, read_checkpoint, write_json
from ...lit_models.encoding.loading import load_codec
from ...lit_models.world.evaluation.controls import were_run
from ...lit_models.world.weights.bundle import (
    VAE_FOLDER,
    bundled_object_model,
    bundled_reward_model,
    bundled_state_model,
)
from ...lit_models.world.weights.lora import final_weights

RECORD_FILE = "demo.json"
BRIEF_NOTE = "trained_briefly.txt"
PREVIOUS_FOLDER = "previous"
STAGES = ("vae", "cache", "world", "state", "objects", "reward")
OUTPUTS = (*STAGES, "model", "rollout.mp4", "comparison.mp4", "preview.gif")
"""What the demo writes. When one is out of date, it and all those after it are made again."""
INPUTS_OF = {
    "vae": {
        "preset": "--preset has changed",
        "rooms": "--rooms has changed",
        "views": "the cameras have changed",
        "layout": "each camera is now a picture of its own",
        "episodes": "the episodes have changed",
        "size": "the pictures' size has changed",
        "frame_stride": "the frame rate has changed",
        "frames": "the recordings have changed",
        "kind": "the kind of data has changed",
    },
    "cache": {"action_keys": "the action columns have changed"},
    "world": {"controls": "the actions have changed", "minutes": "--minutes has changed"},
    "state": {"state_keys": "the state's columns have changed", "states": "the recorded states have changed"},
    "objects": {"labels": "the rewards or successes have changed", "seed": "--seed has changed"},
    "reward": {"labels": "the rewards or successes have changed"},
}
"""The inputs that each stage is the first to depend on, with the words for a change in each."""
OPTIONAL_STAGES = ("state", "objects", "reward")


class DemoFolder:
    """The folder that --out names."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.vae = out / "vae/checkpoints/last.ckpt"
        self.cache = out / "cache"
        self.model = out / "model"
        self._aside: Path | None = None

    def has_begun(self, stage: str) -> bool:
        return any(self.out.glob(f"{stage}/checkpoints/*.ckpt"))

    @property
    def best(self) -> Path:
        return self.best_of("world")

    def best_of(self, stage: str) -> Path:
        """Return the stage's best checkpoint, or its last if it had nothing to validate on."""
        best = self.out / stage / "checkpoints/best.ckpt"
        if best.exists():
            return best
        return best.with_name("last.ckpt")

    @property
    def state_model(self) -> Path | None:
        if not self.has_begun("state"):
            return None
        return self.best_of("state")

    def world_updates(self) -> int:
        return read_checkpoint(self.out / "world/checkpoints/last.ckpt", checksum=False)["global_step"]

    def require_usable(self, dataset_root: Path | None) -> None:
        """Refuse a folder in which the demo would replace the user's files, or would read its own as data."""
        if self.out.is_file():
            raise UserError(f"--out {self.out} is a file. Give a folder.")
        record = self.out / RECORD_FILE
        if record.exists() and "preset" not in read_object(record):
            raise UserError(f"{record} is not the demo's, and it would replace it. Use another --out.")
        is_ours = record.exists() or self.has_begun("vae")
        taken = self._present(OUTPUTS)
        if taken and not is_ours:
            raise UserError(f"{self.out / taken[0]} exists, and the demo would replace it. Use another --out.")
        if dataset_root is None:
            return
        root = dataset_root.resolve()
        is_output = any(root.is_relative_to((self.out / name).resolve()) for name in OUTPUTS)
        holds_output = not is_lerobot(root) and (root == self.out.resolve() or (root / RECORD_FILE).exists())
        if is_output or holds_output:
            raise UserError(
                f"--dataset-root {dataset_root} is where a demo writes its videos, which it would read as data. "
                "Keep the recordings in a folder of their own, and give --out another."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.out / ".demo.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout as error:
            raise UserError(f"Another demo is running in {self.out}. Wait for it, or use another --out.") from error
        try:
            yield
        finally:
            lock.release()

    def follow_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Set aside the stages that were made from other inputs, and record these."""
        path = self.out / RECORD_FILE
        if path.exists() and inputs.get("minutes") is None and self.has_begun("world"):
            with_earlier_minutes = {**inputs, "minutes": read_object(path).get("minutes")}
            change = self._first_change(with_earlier_minutes)
            if change is None or change[0] in OPTIONAL_STAGES:  # Leaving --minutes out asks for no new world model.
                inputs = with_earlier_minutes
        if not path.exists():
            self.set_aside("vae", "it does not record what it was made from")
        elif change := self._first_change(inputs):
            self.set_aside(*change)
        if path.exists() and Cache(self.cache).episodes():
            inputs = {**inputs, "caching_seconds": read_object(path).get("caching_seconds", 0)}
        write_json(path, inputs)

    def recorded_minutes(self) -> float | None:
        return read_object(self.out / RECORD_FILE)["minutes"]

    def record_caching(self, seconds: float) -> float:
        """Return the longest that making this cache has taken. A run that keeps it takes almost no time."""
        path = self.out / RECORD_FILE
        record = read_object(path)
        record["caching_seconds"] = max(seconds, record.get("caching_seconds", 0))
        write_json(path, record)
        return record["caching_seconds"]

    def recorded_size(self) -> tuple[int, int] | None:
        """Return the size of the pictures of the run that is in the folder, if that is of a data set."""
        path = self.out / RECORD_FILE
        if not path.exists():
            return None
        match read_object(path).get("size"):
            case [int(height), int(width)]:
                return height, width
            case _:
                return None

    def composite_views(self) -> list[str] | None:
        """Return the folder's cameras if version 0.2 began it, which knew only the composite and recorded no layout."""
        path = self.out / RECORD_FILE
        if not path.exists() or not self.has_begun("vae"):
            return None
        saved = read_object(path)
        if saved.get("layout") == "separate":
            return None
        return saved.get("views")

    def keeps_vae(self, inputs: Mapping[str, Any]) -> bool:
        """Return whether the recorded VAE follows from these inputs."""
        change = self._first_change(inputs)
        return change is None or change[0] != "vae"

    def _first_change(self, inputs: Mapping[str, Any]) -> tuple[str, str] | None:
        """Return the first stage whose inputs are not the recorded ones, and the reason."""
        saved = read_object(self.out / RECORD_FILE)
        inputs = json.loads(json.dumps(inputs))
        root = inputs["dataset_root"]
        lacks_digests = saved.get("dataset_root") is not None and "frames" not in saved
        if lacks_digests and root is not None and self._was_made_from(root):  # Version 0.2 recorded none.
            for key in ("kind", "frames", "controls"):
                saved[key] = inputs[key]
        saved.setdefault("rooms", False)
        saved.setdefault("layout", "composite")
        if len(inputs.get("views", ())) < 2:  # The layouts are then the same.
            saved["layout"] = inputs.get("layout")
        for stage, reasons in INPUTS_OF.items():
            if stage in OPTIONAL_STAGES and not self.has_begun(stage):  # Nothing was made from their inputs.
                continue
            for key, reason in reasons.items():
                if saved.get(key) != inputs.get(key):
                    return stage, reason
        return None

    def _was_made_from(self, dataset_root: str) -> bool:
        """Return whether the cache holds this data set as it is now, and the world model began on that cache."""
        cache = Cache(self.cache)
        settings = cache.settings()
        if not cache.episodes():
            return not self.has_begun("world")
        try:
            source = open_source(Path(dataset_root), settings.get("action_keys"))
            require_views(source, settings["views"])
            if compare(EpisodeRecords(cache), source, cache.episodes(), settings["views"]) != Differences():
                return False
            if not self.has_begun("world"):
                return True
            checkpoint = read_checkpoint(self.best)
            saved = checkpoint["datamodule_hyper_parameters"]
            arguments = {key: value for key, value in saved.items() if not key.startswith("_")}
            arguments["path"] = self.cache
            data = LatentDataModule(**arguments)
            data.module = WorldModel.from_content(checkpoint, self.best)
            data.setup()
        except UserError:
            return False
        assert data.summary is not None
        for key, value in data.summary.statistics.items():
            if not key.endswith("_mean"):
                continue
            stored = checkpoint["state_dict"][f"normalizer.{key}"]
            if not torch.allclose(value, stored.flatten(), atol=1e-6):
                return False
        return True

    def follow_vae(self) -> None:
        """Set aside a cache or a world model of another VAE, as when the VAE has been trained for longer."""
        ours = load_codec(self.vae).fingerprint()
        cache = Cache(self.cache)
        if cache.episodes() and cache.settings().get("vae", {}).get("fingerprint") != ours:
            self.set_aside("cache", "the VAE has changed")
        if self.has_begun("world"):
            origin = read_checkpoint(self.best, checksum=False)[KEY]["origin"]
            if origin.get("vae", {}).get("fingerprint") != ours:
                self.set_aside("world", "the VAE has changed")

    def follow_objects(self, has_object_model: bool, is_brief: bool) -> None:
        """Set aside a world model that was trained briefly beside an object model, if it must now do without."""
        note = self.out / "world" / BRIEF_NOTE
        if is_brief and not self.has_begun("world"):
            note.parent.mkdir(exist_ok=True)
            note.write_text("The object model is the simulator, so this model is trained only briefly.\n")
        elif not has_object_model and note.exists():
            self.set_aside("world", "it was trained briefly, beside an object model", kept=OPTIONAL_STAGES)

    def export_is_current(self, object_model: Path | None, reward_model: Path | None) -> bool:
        """Return whether `model/` is whole, and holds the weights of the best checkpoints and of the VAE."""
        try:
            export = read_checkpoint(self.model)
            exported_vae = VideoVAE.from_pretrained(self.model / VAE_FOLDER)
            exported_state = _weights_fingerprint(bundled_state_model(self.model))
            exported_objects = _weights_fingerprint(bundled_object_model(self.model))
            exported_reward = _weights_fingerprint(bundled_reward_model(self.model))
        except UserError:
            return False
        if exported_reward != _weights_fingerprint(reward_model):
            return False
        if exported_objects != _weights_fingerprint(object_model):
            return False
        if exported_state != _weights_fingerprint(self.state_model):
            return False
        if _records_controls(self.model) != _records_controls(self.out / "world"):
            return False
        best = read_checkpoint(self.best)
        vae = VideoVAE.from_pretrained(self.vae)
        if CHECKSUMS_KEY not in export:
            return False
        best_weights = final_weights(best["state_dict"], best["hyper_parameters"])
        if fingerprint(export["state_dict"]) != fingerprint(best_weights):
            return False
        return fingerprint(exported_vae.autoencoder.state_dict()) == fingerprint(vae.autoencoder.state_dict())

    def set_aside(self, first: str, reason: str, kept: Sequence[str] = ()) -> None:
        """Move an output, and all that depend on it, to the folder of this run's earlier results."""
        outdated = [name for name in OUTPUTS[OUTPUTS.index(first) :] if name not in kept]
        names = self._present(outdated)
        if not names:
            return
        if self._aside is None:
            self._aside = _first_free_number(self.out / PREVIOUS_FOLDER)
            self._aside.mkdir(parents=True)
        gc.collect()  # Windows cannot move a file that is still memory-mapped.
        # The last goes first, so that an interruption never leaves an output without what it was made from.
        for name in reversed(names):
            _move(self.out / name, self._aside / name)
        print(f"Moved {', '.join(names)} to {self._aside}, since {reason}. They are made again.")

    def _present(self, names: Sequence[str]) -> list[str]:
        """Return the names that hold anything. An empty folder, or a link to one, is a place to write to."""
        return [name for name in names if _holds_anything(self.out / name)]


def _weights_fingerprint(path: Path | None) -> str | None:
    if path is None:
        return None
    return fingerprint(read_checkpoint(path)["state_dict"])


def _records_controls(folder: Path) -> bool:
    record = ScoreRecord.read(folder)
    return record is not None and were_run(record.scores)


def _first_free_number(parent: Path) -> Path:
    number = 1
    while (parent / str(number)).exists():
        number += 1
    return parent / str(number)


def _holds_anything(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("[!.]*"))
    return path.exists() or path.is_symlink()


def _move(path: Path, target: Path) -> None:
    """Move a file or a folder. Of a link, only the link moves, and it goes on pointing at the same place."""
    if path.is_symlink():
        target.symlink_to(path.resolve(), target_is_directory=path.is_dir())
        path.unlink()
    else:
        path.rename(target)
