"""`fit`, `validate`, `test` and `predict`: LightningCLI, with presets, a run folder and plain errors."""

import copy
import pkgutil
import uuid
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from ..callbacks.checkpointer import Checkpointer
from ..callbacks.consolidation import MemoryConsolidation
from ..callbacks.decisions import DecisionPlots
from ..callbacks.media import Media
from ..callbacks.metrics_file import MetricsFile
from ..callbacks.progress import UpdateProgress
from ..callbacks.records import Records
from ..callbacks.run_folder import RunFolder
from ..callbacks.run_summary import RunSummary
from ..callbacks.termination import Termination
from ..datamodules.base import FeedingDataModule
from ..lit_models import PPO, FSDP2Strategy, MemoryLM, WorldModel, WorldTransformer
from ..lit_models.core.atomic import atomic_write
from ..lit_models.core.checkpoint import KEY, AtomicCheckpointIO, check_header, read_checkpoint
from ..lit_models.core.errors import UserError
from ..lit_models.core.hub import files_from
from ..lit_models.core.module import TrainingModule
from .parse_errors import explain
from .run_arguments import RunArguments, prepare

HELP = (
    "Start from a preset, as in `--config world/tiny` (`litloom --help` lists them), and give your own data as "
    "--data.path. After a preset, --model.help and --data.help describe its options, and --print_config shows them all."
)
VERDICT_FILE = "test_verdict.txt"
STRICT_PARSER = {"exit_on_error": False, "allow_abbrev": False}
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}


class LitloomCLI(LightningCLI):
    """Runs any LightningModule. The checks of checkpoints and settings apply to ours."""

    def __init__(self, command: str, arguments: RunArguments) -> None:
        self.command, self.arguments = command, arguments
        super().__init__(
            args=[command, *arguments.args],
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            parser_kwargs={"prog": "litloom", **STRICT_PARSER, command: dict(STRICT_PARSER)},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that runs, since each parser takes time to build. Loading is always weights-only."""
        return {self.command: LightningCLI.subcommands()[self.command] | {"weights_only", "return_predictions"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.description = HELP
        parser.add_class_arguments(Checkpointer, "checkpoint")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(args)
        except ArgumentError as error:
            options = [action.dest for action in self._parser(self.command)._actions]
            raise UserError(explain(str(error), self.command, args, options)) from error

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings silently beat the command line's. Here they come first."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self.command]
        if config.trainer.val_check_interval == 0:
            raise UserError(
                "--trainer.val_check_interval is 0. To turn validation off, use --trainer.limit_val_batches 0."
            )
        if self.arguments.checkpoint is not None:
            # Building one pipeline's module from another's settings can fail in any way, so this comes first.
            wanted = pkgutil.resolve_name(config.model.class_path)
            if issubclass(wanted, TrainingModule):
                check_header(self.arguments.checkpoint, wanted.pipeline, self.arguments.ckpt_path)
        config.ckpt_path = None
        config.trainer.default_root_dir = str(self.arguments.folder)
        model = config.model.get("init_args") or {}
        # Lightning refuses these under manual optimisation, so our modules take them.
        for key, unset in (("accumulate_grad_batches", 1), ("gradient_clip_val", None)):
            if "max_bad_updates" in model and config.trainer[key] != unset:
                own = key if key in model else "max_grad_norm"
                model[own], config.trainer[key] = config.trainer[key], unset
        if self.arguments.checkpoint is not None or model.get("init_from"):
            self.parser.add_instantiator(_on_meta_device, WorldTransformer, subclasses=False)
        self.dump = yaml.safe_load(self._parser(self.command).dump(config, skip_none=False, skip_validation=True))
        self.config_dump = copy.deepcopy(self.dump)  # Lightning would work it out again.

    def instantiate_classes(self) -> None:
        try:
            with files_from(self.arguments.checkpoint):
                super().instantiate_classes()
        except (ValueError, TypeError, ModuleNotFoundError) as error:
            causes = [error]
            while causes[-1].__cause__ is not None and not isinstance(causes[-1], UserError):
                causes.append(causes[-1].__cause__)  # type: ignore[arg-type]
            raise UserError(str(causes[-1])) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self._get(self.config_init, "trainer")
        folder, fitting = self.arguments.folder, self.command == "fit"
        callbacks = [
            *_as_list(config.callbacks),
            RunFolder(self.dump),
            RunSummary(),
            Media(),
            Records(),
            DecisionPlots(),
        ]
        if isinstance(self.model, MemoryLM) and not any(isinstance(c, MemoryConsolidation) for c in callbacks):
            callbacks.insert(0, MemoryConsolidation())
        if config.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(UpdateProgress())
        saving = config.enable_checkpointing is not False
        callbacks.append(self._get(self.config_init, "checkpoint") if saving else Termination())
        loggers = _as_list(config.logger)
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                _tie_to_run(logger, folder.resolve(), self.arguments.wandb_id)
        if fitting and config.logger is not False:
            loggers.insert(0, MetricsFile(folder))
        kwargs |= {"callbacks": callbacks, "logger": loggers or False}
        if config.strategy == "fsdp":
            kwargs["strategy"] = FSDP2Strategy()
        if isinstance(self.model, TrainingModule) and isinstance(config.val_check_interval, int):
            kwargs["val_check_interval"] = config.val_check_interval * self.model.accumulate_grad_batches
        trainer = super().instantiate_trainer(**kwargs)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        return trainer

    def after_instantiate_classes(self) -> None:
        """Find every mistake that can be found before other ranks are launched, so that it is reported once."""
        model, checkpoint = self.model, self.arguments.checkpoint
        if isinstance(model, TrainingModule):
            if self.datamodule is None and not isinstance(model, PPO):
                raise UserError(
                    f"No data module is configured. Add --data, or start from --config {model.pipeline}/tiny."
                )
            for name in model.network_arguments:
                network, given = getattr(model, name), self.dump["model"]["init_args"].get(name)
                if network is not None and given and not hasattr(network, "init_args"):
                    network.init_args = given.get("init_args", {})
            if checkpoint is not None:
                self._check_resumable(model, checkpoint)
            elif str(start := model.options.init_from).endswith(".ckpt"):
                check_header(read_checkpoint(start, checksum=False), model.pipeline, start)
            elif self.command != "fit" and model.options.init_from is None:
                raise UserError(f"`{self.command}` would run on random weights. Give a checkpoint with --ckpt_path.")
        if isinstance(self.datamodule, FeedingDataModule):
            self.datamodule.module = model
            self.datamodule.setup(self.command)
            if checkpoint is not None:
                self.datamodule.warn_of_partial_scoring(self.command, checkpoint.get("datamodule_hyper_parameters", {}))

    def _check_resumable(self, model: TrainingModule, checkpoint: dict[str, Any]) -> None:
        path = self.arguments.ckpt_path
        model.on_load_checkpoint(checkpoint)
        if self.command == "fit" and "optimizer_states" not in checkpoint:
            raise UserError(
                f"{path} holds only weights, so it cannot be resumed. Start from it with --model.init_from."
            )
        for flag, given, saved in (
            ("--seed_everything", self.dump["seed_everything"], checkpoint[KEY]["seed"]),
            ("--model.init_from", model.settings()["init_from"], checkpoint["hyper_parameters"]["init_from"]),
        ):
            if given not in (saved, None, False) and "optimizer_states" in checkpoint:
                raise UserError(
                    f"{flag} {given} cannot take effect, since {path} was trained with {saved}. Leave it out."
                )

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        kwargs = super()._prepare_subcommand_kwargs(subcommand) | {"ckpt_path": self.arguments.ckpt_path}
        self.arguments.checkpoint = None
        return kwargs | {"weights_only": True} | ({"return_predictions": False} if subcommand == "predict" else {})


def _on_meta_device(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights that are about to be loaded need no memory and no initialisation until each rank knows its shard."""
    with torch.device("meta"):
        return cls(*args, **kwargs)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def _tie_to_run(logger: WandbLogger, folder: Path, earlier_id: str | None) -> None:
    """Unless the config says otherwise, W&B's run has its files in the run's folder, its name, and one id for good."""
    settings = logger._wandb_init
    if settings["dir"] == ".":
        settings["dir"] = logger._save_dir = str(folder)
    settings["name"] = settings["name"] or folder.name
    settings["id"] = settings["id"] or earlier_id or uuid.uuid4().hex[:12]


def run(command: str, args: list[str]) -> None:
    arguments = prepare(command, args)
    trainer = LitloomCLI(command, arguments).trainer
    trainer.strategy.barrier()  # Whoever waits for the first rank may then read what the others wrote.
    if trainer.is_global_zero and arguments.folder.exists():
        print(f"The run's files are in {arguments.folder}")
    model = trainer.lightning_module
    if command == "test" and trainer.is_global_zero and isinstance(model, WorldModel) and model.evaluation.verdict:
        with atomic_write(arguments.folder / VERDICT_FILE) as file:
            file.write(f"{model.evaluation.verdict}\n".encode())
        print(f"Verdict: {model.evaluation.verdict}")
