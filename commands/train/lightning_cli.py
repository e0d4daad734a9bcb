"""LightningCLI, with presets, a run folder and plain errors."""

import pkgutil
import uuid
from argparse import ArgumentError
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning
import yaml
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelPruning, ProgressBar, WeightAveraging
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.enums import LightningEnum

from ...callbacks.checkpointer import Checkpointer
from ...callbacks.consolidation import MemoryConsolidation
from ...callbacks.decisions import DecisionPlots
from ...callbacks.media import MediaLogger
from ...callbacks.metrics_file import MetricsFile
from ...callbacks.progress import UpdateProgress
from ...callbacks.records import PredictionWriter
from ...callbacks.run_folder import WANDB_KEY, RunFolder
from ...callbacks.run_summary import RunSummary
from ...callbacks.score_record import ScoreRecorder
from ...callbacks.score_table import ScoreTable
from ...callbacks.termination import Termination, passing_on_sigterm
from ...datamodules.base import BaseDataModule
from ...lit_models import FSDP2Strategy, MemoryLM
from ...lit_models.core.devices import default_device
from ...lit_models.core.errors import UserError
from ...lit_models.core.io.checkpoint import KEY, AtomicCheckpointIO, check_header, read_checkpoint
from ...lit_models.core.io.hub import using_stored_files
from ...lit_models.core.io.locks import run_lock
from ...lit_models.core.io.saving import is_same_setting
from ...lit_models.core.lightning.internals import wandb_settings
from ...lit_models.core.lightning.trainer_checks import check_trainer, starting_preset
from ...lit_models.core.module import TrainingModule
from ...lit_models.core.protocols import HasInitArgs
from .arguments import Argument, effective_settings, texts_of
from .changed_settings import changed_settings
from .construction import construct
from .parse_errors import explain
from .run_arguments import parse_run
from .text_values import kept_as_text

HELP = (
    "Start from a preset, as in `--config world/tiny` (`litloom --help` lists them), and give your own data as "
    "--data.path. After a preset, --model.help and --data.help describe its options, and --print_config shows them all."
)
DEVICE_HELP = "The device to compute on, such as cpu, cuda:1 or mps (default: cuda if available, or else cpu)."
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}

# A callback argument's default may be a `LightningEnum`, as `Timer`'s interval is.
yaml.SafeDumper.add_multi_representer(LightningEnum, lambda dumper, member: dumper.represent_str(member.value))


class LitloomCLI(LightningCLI):
    """A LightningCLI that runs any LightningModule, with extra checkpoint and settings checks for litloom's own."""

    def __init__(self, command: str, arguments: list[Argument], held: ExitStack) -> None:
        """`held` receives the run folder's lock, which is released when the caller closes it."""
        self.command = command
        self._arguments = arguments
        self._held = held
        self._texts: set[str] = set()
        with kept_as_text(self._texts):
            super().__init__(
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                save_config_callback=None,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        header = [f"lightning.pytorch=={lightning.__version__}"]
        parser = LightningArgumentParser(
            prog=f"litloom {self.command}",
            description=HELP,
            dump_header=header,
            exit_on_error=False,
            allow_abbrev=False,
        )
        parser.add_argument("-c", "--config", action="config", help="A preset's name, or a YAML or JSON file.")
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """The model is optional here, since the checkpoint that a first parse finds may name it."""
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
        parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
        parser.add_class_arguments(Checkpointer, "checkpoint")
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint or an export, or `last` or `best`.")
        parser.add_argument("--device", type=str | None, help=DEVICE_HELP)
        if self.command in ("validate", "test"):
            parser.add_argument("--verbose", type=bool, default=True, help="Whether to print the scores.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.run = parse_run(self.command, self._arguments, self._parse)
        self.config = self.run.config
        if self.config.get("model") is None:
            raise UserError("No model is configured. Name a checkpoint, or a config such as --config world/tiny.")

    def _parse(self, arguments: list[Argument]) -> Any:
        self._texts.update(texts_of(arguments))
        texts = []
        for place, argument in enumerate(arguments):
            if argument.flag in ("--model.help", "--data.help") and argument.value is None:
                texts.append(self._help_for_chosen_class(argument.flag, arguments[:place]))
            else:
                texts.append(argument.text)
        try:
            return self.parser.parse_args(texts)
        except ArgumentError as error:
            refusal = error
        raise UserError(explain(self.parser, arguments, refusal))

    def _help_for_chosen_class(self, flag: str, earlier: list[Argument]) -> str:
        """Complete `--model.help` or `--data.help` with the class that the earlier arguments have chosen."""
        section = flag.removeprefix("--").removesuffix(".help")
        config = self._parse([argument for argument in earlier if argument.settings])
        class_path = config.get(f"{section}.class_path")
        if not class_path:
            return flag
        return f"{flag}={class_path}"

    def before_instantiate_classes(self) -> None:
        config = self.config
        run = self.run
        if config.trainer.val_check_interval == 0:
            raise UserError(
                "--trainer.val_check_interval is 0. To turn validation off, use --trainer.limit_val_batches 0."
            )
        if self.command == "fit":
            self._held.enter_context(run_lock(run.folder))
            run.require_free_folder()
        cls = pkgutil.resolve_name(config.model.class_path)
        if run.checkpoint is not None and issubclass(cls, TrainingModule):
            # Building one pipeline's module from another's settings can fail in any way, so this comes first.
            check_header(run.checkpoint, cls.pipeline, run.ckpt_path)
        config.ckpt_path = None
        config.trainer.default_root_dir = str(run.folder)
        if issubclass(cls, TrainingModule):
            self._move_setting_to_module("accumulate_grad_batches", 1, "accumulate_grad_batches")
            self._move_setting_to_module("gradient_clip_val", None, cls.clipping_argument)
        self.dump = yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))
        self.dump.pop("device", None)  # The trainer's settings hold it now.
        if self.command == "fit":
            rank_zero_only(run.warn_of_changes_by_configs)(self.dump)

    def _move_setting_to_module(self, key: str, unset: object, own: str) -> None:
        """Move a trainer setting to the module's argument `own`. Lightning refuses it under manual optimisation."""
        trainer = self.config.trainer
        model = self.config.model.get("init_args") or {}
        # A saved config has both keys, and its trainer value is then only the unset default.
        given = effective_settings(self.run.arguments, f"trainer.{key}", f"model.{own}")
        if trainer[key] != unset or list(given) == [f"trainer.{key}"]:
            if own not in model:
                raise UserError(f"--trainer.{key} cannot take effect: {self.config.model.class_path} does not take it.")
            model[own] = trainer[key]
            trainer[key] = unset

    def instantiate_classes(self) -> None:
        loads_weights = self.run.checkpoint is not None or bool(self.config.get("model.init_args.init_from"))
        classes = [pkgutil.resolve_name(callback.class_path) for callback in _as_list(self.config.trainer.callbacks)]
        copies_weights_at_setup = any(issubclass(cls, WeightAveraging | ModelPruning) for cls in classes)
        on_meta_device = loads_weights and not copies_weights_at_setup
        with using_stored_files(self.run.checkpoint):
            self.config_init = construct(self.parser, self.config, self.dump, on_meta_device)
        self.datamodule = self.config_init.get("data")
        self.model = self.config_init.model
        try:
            self.trainer = self.instantiate_trainer()
        except (ValueError, TypeError, ModuleNotFoundError) as error:  # Only Lightning's checks run in there.
            raise UserError(str(error)) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init.trainer
        kwargs["callbacks"] = self._callbacks()
        loggers = self._loggers()
        if loggers:
            kwargs["logger"] = loggers
        else:
            kwargs["logger"] = False
        if config.accelerator == "auto" and not _chooses_its_devices(config.strategy):
            kwargs["accelerator"] = default_device().type
        if config.strategy == "fsdp":
            kwargs["strategy"] = FSDP2Strategy()
        if isinstance(self.model, TrainingModule) and isinstance(config.val_check_interval, int):
            kwargs["val_check_interval"] = config.val_check_interval * self.model.accumulate_grad_batches
        settings = {**config, **kwargs}
        trainer = Trainer(**settings)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        return trainer

    def _callbacks(self) -> list[Callback]:
        config = self.config_init.trainer
        callbacks = [*_as_list(config.callbacks)]
        if self.config.get("verbose"):
            callbacks.append(ScoreTable())
        callbacks += [
            RunFolder(self.dump),
            RunSummary(),
            MediaLogger(),
            PredictionWriter(),
            DecisionPlots(),
        ]
        if isinstance(self.model, MemoryLM) and not _includes(callbacks, MemoryConsolidation):
            callbacks.insert(0, MemoryConsolidation())
        if self.command == "test" and isinstance(self.model, TrainingModule) and self.run.checkpoint is not None:
            callbacks.append(ScoreRecorder(changed_settings(self.run, self.model, self.datamodule)))
        if config.enable_progress_bar is not False and not _includes(callbacks, ProgressBar):
            callbacks.append(UpdateProgress())
        checkpointer = self.config_init.checkpoint
        checkpointer.locks = False  # This process holds the lock already.
        if config.enable_checkpointing is False:
            callbacks.append(Termination())
        else:
            callbacks.append(checkpointer)
        return callbacks

    def _loggers(self) -> list[Logger]:
        config = self.config_init.trainer
        run = self.run
        wandb_id = None
        if run.is_in_run_folder and run.checkpoint:  # A checkpoint that is taken to another folder starts a new run.
            wandb_id = run.checkpoint.get(WANDB_KEY)
        loggers = _as_list(config.logger)
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                _tie_to_run(logger, run.folder.resolve(), wandb_id)
        if self.command == "fit" and config.logger is not False:
            loggers.insert(0, MetricsFile(run.folder))
        return loggers

    def after_instantiate_classes(self) -> None:
        """Run all possible checks before other ranks are launched, so that each error is reported once."""
        model = self.model
        checkpoint = self.run.checkpoint
        if isinstance(model, TrainingModule):
            check_trainer(self.trainer, model, self.command)
            if self.datamodule is None and model.needs_data_module:
                preset = starting_preset(model.pipeline)
                raise UserError(f"No data module is configured. Add --data, or start from --config {preset}.")
            for name in model.network_arguments:
                network = getattr(model, name)
                given = self.dump["model"]["init_args"].get(name)
                if network is not None and given and not isinstance(network, HasInitArgs):
                    network.init_args = given.get("init_args", {})
            init_from = model.hparams.get("init_from")
            if checkpoint is not None:
                self._check_resumable(model, checkpoint)
            elif str(init_from).endswith(".ckpt"):
                check_header(read_checkpoint(str(init_from), checksum=False), model.pipeline, init_from)
            elif self.command != "fit" and init_from is None and model.needs_training:
                raise UserError(f"`{self.command}` would run on random weights. Give a checkpoint with --ckpt_path.")
        if isinstance(self.datamodule, BaseDataModule):
            self.datamodule.module = model
            self.datamodule.setup(self.command)
            if checkpoint is not None:
                self.datamodule.warn_of_partial_scoring(self.command, checkpoint.get("datamodule_hyper_parameters", {}))

    def _check_resumable(self, model: TrainingModule, checkpoint: dict[str, Any]) -> None:
        path = self.run.ckpt_path
        model.on_load_checkpoint(checkpoint)
        if self.command == "fit" and "optimizer_states" not in checkpoint:
            raise UserError(
                f"{path} holds only weights, so it cannot be resumed. Start from it with --model.init_from."
            )
        if "optimizer_states" not in checkpoint:
            return
        _refuse_change("--seed_everything", self.dump["seed_everything"], checkpoint[KEY]["seed"], path)
        saved_init_from = checkpoint["hyper_parameters"].get("init_from")
        _refuse_change("--model.init_from", model.settings().get("init_from"), saved_init_from, path)

    def run_command(self) -> None:
        """Run the trainer's stage. Checkpoints are always loaded with `weights_only=True`."""
        options = {}
        if self.command == "predict":
            options["return_predictions"] = False
        elif self.command != "fit":
            options["verbose"] = False  # `ScoreTable` prints the scores.
        self.run.checkpoint = None
        stage = getattr(self.trainer, self.command)
        with passing_on_sigterm(self.trainer):
            stage(self.model, datamodule=self.datamodule, ckpt_path=self.run.ckpt_path, weights_only=True, **options)


def _refuse_change(flag: str, given: Any, saved: Any, ckpt_path: Path | None) -> None:
    """Refuse another value for a setting that only has an effect when a run begins."""
    if given not in (None, False) and not is_same_setting(saved, given):
        raise UserError(f"{flag} {given} cannot take effect, since {ckpt_path} was trained with {saved}. Leave it out.")


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    if isinstance(value, list):
        return list(value)
    return [value]


def _includes(callbacks: list[Callback], cls: type[Callback]) -> bool:
    return any(isinstance(callback, cls) for callback in callbacks)


def _chooses_its_devices(strategy: Strategy | str) -> bool:
    if not isinstance(strategy, Strategy):
        return False
    return bool(strategy.accelerator or getattr(strategy, "parallel_devices", None))


def _tie_to_run(logger: WandbLogger, folder: Path, earlier_id: str | None) -> None:
    """Default the W&B run's folder and name to those of the litloom run, and keep its id across resumes."""
    settings = wandb_settings(logger, default_dir=str(folder))
    if not settings["name"]:
        settings["name"] = folder.name
    if not settings["id"]:
        settings["id"] = earlier_id or uuid.uuid4().hex[:12]
