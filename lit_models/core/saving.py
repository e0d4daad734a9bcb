"""What a module's checkpoint holds, and the ways back from one."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from .checkpoint import FORMAT_VERSION, KEY, check_header, check_tensors, plain, read_checkpoint, write_export
from .errors import UserError, require_at_least, warn
from .hub import files_from
from .internals import attached_trainer, weight_averages
from .networks import class_path, describe, without_ignored
from .randomness import seeded
from .spawn import HANDOVER_KEY, pack, unpack


class StoredModule(LightningModule):
    """The settings and the state of a `TrainingModule`, as plain data that a weights-only load accepts."""

    pipeline: ClassVar[str]
    """The name that checkpoints carry, and the presets' folder."""
    network_arguments: ClassVar[tuple[str, ...]] = ("network",)
    """Constructor arguments that are networks, kept as attributes of the same name."""
    fixed_arguments: ClassVar[tuple[str, ...]] = ()
    """Other arguments that decide what the weights mean, and so cannot differ from a checkpoint's."""

    built_from_config = False
    """Whether the command line built it, and so its networks too."""

    _keywords: list[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """`hparams` will also hold what a subclass passes to its base, which the subclass itself may not accept."""
        module = super().__new__(cls)
        vars(module)["_keywords"] = list(kwargs)
        return module

    def __init__(self, init_from: str | Path | None) -> None:
        super().__init__()
        self.bad_updates = 0
        """How many updates in a row were skipped as non-finite."""
        self.pending_batches = 0
        """Batches whose gradients wait for the next update. A checkpoint resumes exactly only when this is 0."""
        self.seed = 0
        self._init_from = init_from
        self.queued_weights: dict[str, Tensor] = {}
        """Memory-mapped tensors that are loaded after sharding, so that a rank keeps only its own part."""
        self._restored = False
        self._epoch_sums: dict[str, tuple[float, int]] = {}
        self._epoch_of_last_batch = -1
        self._in_worker = False

    @property
    def stage(self) -> str | None:
        """What the trainer is doing, or last did: fit, validate, test or predict. None without a trainer."""
        trainer = attached_trainer(self)
        return None if trainer is None else trainer.state.fn

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self._in_worker and self.stage == "fit" and self.trainer.state.finished:
            state[HANDOVER_KEY] = pack(self)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if HANDOVER_KEY in state_dict:
            state_dict, strict = unpack(self, state_dict), True
        return super().load_state_dict(state_dict, strict, assign)

    @property
    def options(self) -> Any:
        """The saved constructor arguments, as attributes."""
        return self.hparams

    def check_numbers(self, shares: Sequence[str] = (), signed: Sequence[str] = ()) -> None:
        """Refuse negative numbers but the `signed`, `shares` above 1, and betas that AdamW cannot use."""
        for name in shares:
            if (self.hparams[name] or 0) > 1:
                raise UserError(f"{name} is {self.hparams[name]}; it must be at most 1.")
        numbers = {key: value for key, value in self.hparams.items() if isinstance(value, int | float)}
        require_at_least(0, **{key: value for key, value in numbers.items() if key not in signed})
        if not all(0 <= beta < 1 for beta in self.hparams.get("betas", ())):
            raise UserError(f"betas is {list(self.options.betas)}; each must be at least 0 and below 1.")

    def load_initial_weights(self, name: str | Path) -> None:
        """Start from another run's weights."""
        checkpoint = read_checkpoint(name)
        check_header(checkpoint, self.pipeline, name)
        check_tensors(checkpoint["state_dict"], self.state_dict(), name)
        self.load_state_dict(checkpoint["state_dict"])

    def load_pending_weights(self) -> None:
        """Load `init_from`, which waits for a trainer's set-up or the first use, since a checkpoint may come first."""
        if self._init_from is not None:
            self.load_initial_weights(self._init_from)
            self._init_from = None

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as plain data, with the networks that do not follow from the other ones."""
        networks = {name: getattr(self, name) for name in self.network_arguments}
        return plain(
            {key: value for key, value in self.hparams.items() if not key.startswith("_")}
            | {
                name: describe(network) if network is not None and not hasattr(network, "built_by_default") else None
                for name, network in networks.items()
            }
        )

    def header(self) -> dict[str, Any]:
        """The part of a checkpoint's own entry that needs no trainer."""
        return {
            "format_version": FORMAT_VERSION,
            "pipeline": self.pipeline,
            "class_path": class_path(type(self)),
            "keywords": self._keywords,
            "seed": self.seed,
            "bad_updates": self.bad_updates,
            "pending_batches": self.pending_batches,
            "epoch_sums": dict(self._epoch_sums),
            "files": {key: text for part in self.modules() for key, text in getattr(part, "stored_files", {}).items()},
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self.settings()
        if "loops" in checkpoint:
            _settle_epochs(checkpoint["loops"]["fit_loop"], self.current_epoch == self._epoch_of_last_batch)
        run = {
            "data_class_path": None if data is None else class_path(type(data)),
            "world_size": self.trainer.world_size,
        }
        checkpoint[KEY] = self.header() | run

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        resumes = self.stage == "fit" and not self.trainer.state.finished
        if resumes and "current_model_state" in checkpoint and not weight_averages(self.trainer):
            raise UserError(
                "The checkpoint was trained with WeightAveraging, and its weights are the average. Give that callback "
                "again to resume, or start a new run with init_from."
            )
        saved, ours = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY], self.settings()
        for name in (*self.network_arguments, *self.fixed_arguments):
            if name in saved and not isinstance(saved[name], nn.Module):
                _refuse_change(name, saved[name], ours[name])
        if "state_dict" in checkpoint and self.strict_loading:
            check_tensors(checkpoint["state_dict"], self.state_dict(), "The checkpoint")
        if any(parameter.is_meta for parameter in self.parameters()):
            self.queued_weights = dict(checkpoint["state_dict"])
        header = checkpoint[KEY]
        self.seed, self.bad_updates = header["seed"], header["bad_updates"]
        self._epoch_sums = dict(header["epoch_sums"])
        self._restored, self._init_from = True, None
        if resumes and self.trainer.is_global_zero:
            if header["world_size"] != self.trainer.world_size:
                warn(f"Resuming on {self.trainer.world_size} rank(s) a run that had {header['world_size']}.")
            if header["pending_batches"]:
                warn(f"The checkpoint fell inside an accumulation; {header['pending_batches']} batch(es) are lost.")

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        """Write what using the model needs of a checkpoint."""
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] | {"init_from": None}
        write_export(folder, checkpoint, checkpoint["state_dict"], settings)

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """The module of a checkpoint or an exported folder, checked for damage, on the CPU and in evaluation mode."""
        return cls.from_content(read_checkpoint(path), path)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Lightning's, with any Hugging Face config and tokenizer taken from the checkpoint."""
        ours = isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).exists()
        if ours and Path(checkpoint_path).is_dir():
            raise UserError(f"{checkpoint_path} is a folder, which Lightning cannot read. Use from_pretrained.")
        with files_from(read_checkpoint(checkpoint_path, checksum=False) if ours else None):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        """As `from_pretrained`, for a checkpoint that has been read. `path` names it in messages."""
        check_header(checkpoint, cls.pipeline, path)
        with seeded(0, torch.device("cpu")), files_from(checkpoint):
            module = cls(**constructor_arguments(cls, checkpoint))
            module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.eval()


def constructor_arguments(cls: type, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings that `cls` takes. The others must be its bases', which its constructor sets for itself."""
    saved = {key: without_ignored(value) for key, value in checkpoint["hyper_parameters"].items()}
    header = checkpoint[KEY]
    own, *inherited = (inspect.signature(base.__init__).parameters for base in cls.__mro__)  # type: ignore[misc]
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in own.values()):
        passed = header.get("keywords", saved) if header["class_path"] == class_path(cls) else saved
        return {key: value for key, value in saved.items() if key in own or key in passed}
    if foreign := [key for key in saved if not any(key in names for names in (own, *inherited))]:
        raise UserError(
            f"The checkpoint is a {header['class_path']}, and {cls.__name__} does not take its {', '.join(foreign)}. "
            "Load it with that class, or upgrade litloom."
        )
    return {key: value for key, value in saved.items() if key in own}


def _settle_epochs(loop: dict[str, Any], inside: bool) -> None:
    """Keep Lightning from resuming with a spurious epoch of one batch, which would also split an accumulation.

    It does so from a checkpoint made after its last epoch, and once an earlier resume at an epoch's end has left an
    epoch uncounted as started.
    """
    for counts in loop["epoch_progress"].values():
        counts["ready"] = counts["started"] = counts["processed"] + inside
    epochs, batches = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    if batches["is_last_batch"] and epochs["completed"] == epochs["ready"]:
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _refuse_change(name: str, saved: Any, given: Any) -> None:
    """Compare a setting with the checkpoint's, down to a network's single argument."""
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in sorted(saved.keys() & given.keys()):
            if key != "init_args":
                _refuse_change(f"{name}.{key}", saved[key], given[key])
            elif saved[key] is not None and given[key] is not None:
                _refuse_change(name, saved[key], given[key])
    elif saved != given:
        saved, given = (value["class_path"] if isinstance(value, dict) else value for value in (saved, given))
        raise UserError(
            f"model.{name} is {given}, but the checkpoint was trained with {saved}. "
            "Leave the setting out, or start a new run."
        )
