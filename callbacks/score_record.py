"""test_record.json: a test's scores with what they were measured on, so that an export can tell if they are its own."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from ..datamodules import LatentDataModule
from ..datamodules.base import BaseDataModule
from ..lit_models import WorldModel
from ..lit_models.core.errors import UserError
from ..lit_models.core.io.checkpoint import fingerprint
from .run_folder import scores_of_test, verdict_of, write_result

SCORE_RECORD_FILE = "test_record.json"


@dataclass(frozen=True)
class ScoreRecord:
    """One test. It repeats the scores, since a later test may replace test_metrics.json alone. It names no path.

    Attributes:
        weights: The fingerprint of the tested weights. In an export it is that of their exported form.
        vae: For a world model, the fingerprint of the VAE that drew the scored pictures, with its decoder.
        scores: The entries of test_metrics.json, without their prefix `test/`.
        verdict: A world model's or an object model's verdict.
        on_validation: Whether the validation data was scored.
        on_new_episodes: Whether any scored episode is not in the checkpoint's own data. None if that is unknown.
        changed_settings: The flags that made the test differ from the checkpoint's settings, with their values. A
            value that could be a path is None.
    """

    weights: str
    vae: str | None
    scores: dict[str, Any]
    verdict: str
    on_validation: bool
    on_new_episodes: bool | None
    changed_settings: dict[str, str | None]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / SCORE_RECORD_FILE
        if not path.is_file():
            return None
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is of a later version. Delete it, or test again.") from error

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


class ScoreRecorder(Callback):
    """Writes the `ScoreRecord` of a test into the run's folder."""

    def __init__(self, changed_settings: dict[str, str | None]) -> None:
        self.changed_settings = changed_settings
        self._weights = ""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Hash the weights in memory, since a run that is still training may replace their file at any time."""
        weights = {key: value for key, value in pl_module.state_dict().items() if _is_dense_tensor(value)}
        self._weights = fingerprint(weights)

    def on_test_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        scores = {key.removeprefix("test/"): value for key, value in scores_of_test(trainer, pl_module).items()}
        vae = None
        if isinstance(pl_module, WorldModel):
            vae = pl_module.encoders.fingerprint_with_decoder()
        data = trainer.datamodule
        on_new_episodes = None
        if isinstance(data, LatentDataModule):
            on_new_episodes = data.tests_on_new_episodes
        record = ScoreRecord(
            weights=self._weights,
            vae=vae,
            scores=scores,
            verdict=verdict_of(pl_module),
            on_validation=isinstance(data, BaseDataModule) and data.tests_on_validation,
            on_new_episodes=on_new_episodes,
            changed_settings=self.changed_settings,
        )
        write_result(Path(trainer.default_root_dir) / SCORE_RECORD_FILE, record.to_json())


def _is_dense_tensor(value: object) -> bool:
    """A user's module may keep other state. It cannot be exported then, and must still be testable."""
    return isinstance(value, Tensor) and value.layout == torch.strided
