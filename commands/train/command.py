"""`fit`, `validate`, `test` and `predict`. Their arguments in Python become the flags that LightningCLI parses."""

# ruff: noqa: PT028  # `test` is a command, and not a test.

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..calling import command
from .arguments import Argument, read_argument, split_arguments, training_flags
from .lightning_cli import LitloomCLI

Configs = str | Path | Sequence[str | Path] | None
Settings = Mapping[str, Any] | None
ClassSettings = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class RunResult:
    """What `fit`, `validate`, `test` and `predict` return.

    Attributes:
        folder: The run's folder.
        ckpt_path: The last checkpoint that `fit` saved, or the one that the others loaded. None if there is none.
        metrics: The latest value of each logged metric, such as `val/loss`.
    """

    folder: Path
    ckpt_path: Path | None
    metrics: dict[str, float]


@command
def fit(
    *,
    config: Configs = None,
    model: ClassSettings = None,
    data: ClassSettings = None,
    trainer: Settings = None,
    checkpoint: Settings = None,
    ckpt_path: str | Path | None = None,
    seed_everything: int | bool | None = None,
    device: str | torch.device | None = None,
) -> RunResult:
    """Train a model.

    Each key of a section is a flag: `trainer={"max_steps": 20}` is `--trainer.max_steps 20`, and
    `model={"network.width": 8}` is `--model.network.width 8`. The values are plain data or paths, as in a config file.

    Args:
        config: A preset's name such as world/tiny, a YAML or JSON file, or a list of these, applied in order.
        model: The module's settings, which override the configs. The key `class_path`, or a string, chooses its class.
        data: The same for the data module.
        trainer: The `Trainer`'s settings. `default_root_dir` is the run's folder.
        checkpoint: The `Checkpointer`'s settings.
        ckpt_path: A checkpoint to resume from, or last or best for that of the run's folder.
        seed_everything: The random seed. Default: the checkpoint's, or the config's, or 0.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.
    """
    return _call(
        "fit",
        config=config,
        model=model,
        data=data,
        trainer=trainer,
        checkpoint=checkpoint,
        ckpt_path=ckpt_path,
        seed_everything=seed_everything,
        device=device,
    )


@command
def validate(
    *,
    ckpt_path: str | Path | None = None,
    config: Configs = None,
    model: ClassSettings = None,
    data: ClassSettings = None,
    trainer: Settings = None,
    seed_everything: int | bool | None = None,
    device: str | torch.device | None = None,
    verbose: bool = True,
) -> RunResult:
    """Score a checkpoint on the validation data. The arguments are those of `fit`, and `verbose` prints the scores."""
    return _call(
        "validate",
        config=config,
        model=model,
        data=data,
        trainer=trainer,
        ckpt_path=ckpt_path,
        seed_everything=seed_everything,
        device=device,
        verbose=verbose,
    )


@command
def test(
    *,
    ckpt_path: str | Path | None = None,
    config: Configs = None,
    model: ClassSettings = None,
    data: ClassSettings = None,
    trainer: Settings = None,
    seed_everything: int | bool | None = None,
    device: str | torch.device | None = None,
    verbose: bool = True,
) -> RunResult:
    """Score a checkpoint on the test data, and write test_metrics.json. The arguments are those of `validate`."""
    return _call(
        "test",
        config=config,
        model=model,
        data=data,
        trainer=trainer,
        ckpt_path=ckpt_path,
        seed_everything=seed_everything,
        device=device,
        verbose=verbose,
    )


@command
def predict(
    *,
    ckpt_path: str | Path | None = None,
    config: Configs = None,
    model: ClassSettings = None,
    data: ClassSettings = None,
    trainer: Settings = None,
    seed_everything: int | bool | None = None,
    device: str | torch.device | None = None,
) -> RunResult:
    """Write what a checkpoint makes of the data into the run's folder. The arguments are those of `fit`."""
    return _call(
        "predict",
        config=config,
        model=model,
        data=data,
        trainer=trainer,
        ckpt_path=ckpt_path,
        seed_everything=seed_everything,
        device=device,
    )


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it from any test file that imports it.


def run_command_line(name: str, words: Sequence[str]) -> None:
    """Run one of the four commands from the words after its name."""
    _run(name, split_arguments(name, words))


def _call(name: str, **keywords: Any) -> RunResult:
    arguments = [read_argument(flag, text) for flag, text in training_flags(keywords)]
    cli = _run(name, arguments)

    ckpt_path = cli.run.ckpt_path
    if name == "fit":
        ckpt_path = cli.run.folder / "checkpoints/last.ckpt"
        if not cli.trainer.checkpoint_callbacks or not ckpt_path.exists():
            ckpt_path = None
    metrics = {key: float(value) for key, value in cli.trainer.callback_metrics.items()}
    return RunResult(cli.run.folder, ckpt_path, metrics)


def _run(name: str, arguments: list[Argument]) -> LitloomCLI:
    with ExitStack() as held:
        cli = LitloomCLI(name, arguments, held)
        cli.run_command()
        cli.trainer.strategy.barrier()  # Once rank 0 exits, the other ranks' files are complete too.
    if cli.trainer.is_global_zero and cli.run.folder.exists():
        print(f"The run's files are in {cli.run.folder}")
    return cli
