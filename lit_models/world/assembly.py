"""How a world model comes to fit its data: shapes, starting weights, frozen encoders and checkpoints."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..core.checkpoint import KEY, check_header, check_tensors, is_ours, read_checkpoint, write_export
from ..core.errors import UserError, warn
from ..core.module import TrainingModule
from ..core.networks import class_path
from ..core.pretrained import locate, read_weights
from ..encoding import Codec, TextEncoder, load_recorded_codec
from .batch import DataSummary, Inputs
from .cameras import ACTION_LABELS, Steps, typical_steps
from .normalizer import Normalizer
from .transformer import WorldTransformer
from .weights import NEW_BRANCHES, add_lora, base_name, final_weights, wan_arguments

_STEERING = ("action_dim", "action_labels", "prope")
_MEANING = ("mode", "height", "width", "views", "action_keys", "frame_stride")
"""A cache's settings that decide what its numbers mean to a trained model."""


class WorldAssembly(TrainingModule):
    """The part of `WorldModel` that runs before and after its steps."""

    pipeline = "world"
    fixed_arguments = ("prediction", "lora_rank", "lora_alpha")
    network: Any
    _network_was_given = False

    def __init__(self, accumulate_grad_batches: int, max_bad_updates: int, init_from: str | Path | None) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.normalizer: Any = None
        self.ema: nn.Module | None = None
        self.origin: dict[str, Any] = {}
        """Where the training cache is, how it was made, and which frozen encoders belong to it."""
        self._frozen: dict[str, Any] = {}  # Outside the module tree, so that checkpoints do not copy them.

    def sharded_networks(self) -> list[nn.Module]:
        return [network for network in (self.network, self.ema) if network is not None]

    # Frozen encoders.

    def codec(self, flag: str = "--model.vae") -> Codec:
        """The VAE of the training cache. `flag` is how a message says to point to one that has moved."""
        if "vae" not in self._frozen:
            channels = self.normalizer.inputs.channels
            self._frozen["vae"] = load_recorded_codec(self.origin.get("vae", {}), channels, self.options.vae, flag)
        return self._frozen["vae"].to(self.device)

    def embed(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """A batch's `text` and `text_mask` for these captions, from the frozen text encoder."""
        if "text" not in self._frozen:
            self._frozen["text"] = self._load_text_encoder()
        tokens, mask, cut = self._frozen["text"].to(self.device)([captions] if isinstance(captions, str) else captions)
        if cut and not self._frozen.get("warned"):
            self._frozen["warned"] = True
            warn(f"Cut {cut} caption(s) at {mask.shape[1]} tokens. Later ones are cut without a warning.")
        return {"text": tokens, "text_mask": mask}

    def _load_text_encoder(self) -> TextEncoder:
        hp, record = self.options, self.origin.get("text", {})
        recorded = {key: record.get(key, {}).get("name") for key in ("text_encoder", "tokenizer")}
        if not (hp.text_encoder or recorded["text_encoder"]):
            raise UserError(
                "Captions need a text encoder, and none is recorded. Name one with text_encoder (--text-encoder)."
            )
        tokenizer = hp.tokenizer or (None if hp.text_encoder else recorded["tokenizer"])
        limit = record.get("max_text_tokens", hp.max_text_tokens)
        encoder = TextEncoder(hp.text_encoder or recorded["text_encoder"], tokenizer, limit)
        found = encoder.settings()
        self._check_origin({"text": found})
        self.origin = self.origin | {"text": found}
        return encoder

    def with_text(self, batch: Any) -> Any:
        """The batch with its captions embedded, unless it brings embeddings or the network reads no text."""
        reads = self.normalizer is None or self.normalizer.inputs.text_dim
        wanted = isinstance(batch, Mapping) and batch.get("caption") is not None and batch.get("text") is None
        return {**batch, **self.embed(batch["caption"])} if reads and wanted else batch

    # The data's shapes and statistics.

    def adapt(self, summary: DataSummary) -> None:
        """Shape the network for a data set, or check that a shaped one suits it. `Trainer` calls this for you."""
        hp = self.options
        if self.normalizer is None:
            adapt = getattr(self.network, "adapt", None)
            inputs = adapt(summary.inputs) if adapt else summary.inputs
            overlap = hp.memory_selection == "overlap"
            if overlap and not summary.inputs.cameras:
                raise UserError("memory_selection: overlap needs camera poses, and the data has none. Use window.")
            self.normalizer = Normalizer(replace(inputs, cameras=inputs.cameras or overlap), summary.statistics)
            self.normalizer.to(self.device)
            if hp.lora_rank:
                add_lora(self.network, hp.lora_rank, hp.lora_alpha or hp.lora_rank)
            if hp.ema_decay:
                self.ema = copy.deepcopy(self.network).requires_grad_(False)
        else:
            ours, data = self.normalizer.inputs, summary.inputs
            actions = (data.action_dim or data.action_labels) and not (ours.action_dim or ours.action_labels)
            for name, unused in (("actions", actions), ("text", data.text_dim and not ours.text_dim)):
                if unused:
                    warn(f"The model was built without {name}, so it ignores the data's.")
        self.normalizer.check(summary.inputs)
        self._check_origin(summary.origin, _MEANING)
        self.origin = self.origin | summary.origin

    def adapt_to_data(self) -> None:
        summary = getattr(self.trainer.datamodule, "summary", None)  # type: ignore[attr-defined]
        if summary is None and self.normalizer is None:
            summary = self._summarise(self._first_batch())
        if self._init_from is not None:
            self._start_from(self._init_from, summary)
            self._init_from = None
        elif summary is not None:
            self.adapt(summary)
        hp, reads = self.options, self.normalizer.inputs.text_dim
        if summary is not None and not summary.inputs.text_dim and self.trainer.state.fn == "fit":
            remedy = "`litloom cache --what text` adds it to a cache."
            if hp.text_encoder and not reads:
                raise UserError(f"text_encoder is given, but the data has no text. {remedy}")
            if (reads or hp.caption_dropout) and self.trainer.is_global_zero:
                warn(f"The data has no text, so every clip gets the empty prompt. {remedy}")

    def _first_batch(self) -> Any:
        trainer = self.trainer
        loops: Any = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
        loader = loops.get(trainer.state.fn, trainer.predict_loop)._data_source.dataloader()
        if isinstance(loader, Iterator):
            raise UserError("The shapes come from a first batch, which an iterator would lose. Pass a DataLoader.")
        with isolate_rng():
            return next(iter(loader), None)

    def _summarise(self, batch: Any) -> DataSummary:
        """What one batch tells about a user's own data."""
        inputs, statistics, origin = Inputs.of(self.with_text(batch)), {}, {}
        if "text" in self._frozen:
            statistics["empty_text"] = self.embed([""])["text"][0, :1].cpu()
        if inputs.action_labels and not 0 <= batch["action"].min() <= batch["action"].max() < ACTION_LABELS:
            raise UserError("An action label is 9·move + turn, from 0 to 80. For other numbers give vectors [B,T,A].")
        if inputs.cameras:
            if batch["intrinsic"][..., :2, 2].max() > 2:
                raise UserError(
                    "The batch's intrinsic is in pixels. Divide its first two rows by the width and height."
                )
            steps = self.trainer.strategy.broadcast(typical_steps(list(batch["w2c"].double().cpu().numpy())))
            statistics["camera_scale"], origin["pose_steps"] = torch.tensor(Steps().move / steps.move), list(steps)
        return DataSummary(inputs, statistics, origin)

    def _check_origin(self, other: Mapping[str, Any], settings: Sequence[str] = ()) -> None:
        for key in settings:
            if key in other and key in self.origin and other[key] != self.origin[key]:
                raise UserError(
                    f"The model and the data differ in {key}: {self.origin[key]} and {other[key]}. "
                    "Use data like the model's, or start a new run with init_from."
                )

        def encoders(origin: Mapping[str, Any]) -> dict[str, Any]:
            text = origin.get("text", {})
            return {
                "VAE": origin.get("vae"),
                "text encoder": text.get("text_encoder"),
                "tokenizer": text.get("tokenizer"),
            }

        for (kind, ours), theirs in zip(encoders(self.origin).items(), encoders(other).values(), strict=True):
            prints = {record.get("fingerprint") if record else None for record in (ours, theirs)}
            if None not in prints and len(prints) > 1:
                raise UserError(
                    f"The model belongs to another {kind}: {ours['name']} and {theirs['name']} have different "
                    f"fingerprints. Use the {kind} that it was trained with, or start a new run."
                )

    # Starting weights.

    def _start_from(self, name: str | Path, summary: DataSummary | None) -> None:
        """Queue our own weights or Wan's. Only LoRA and new action or camera layers may be absent."""
        weights, sizes, prediction = self._read_ours(name) if is_ours(name) else self._read_wan(name)
        if prediction != self.options.prediction and self.trainer.is_global_zero:
            warn(f"{name} has prediction: {prediction}, and has to unlearn that for {self.options.prediction}.")
        if sizes and self.normalizer is None:
            self._resize(name, sizes)
        if summary is not None:
            self.adapt(summary)
        state = {key: tensor for key, tensor in self.state_dict().items() if key.startswith("network.")}
        keys = [
            key for key in state if base_name(key) in weights or not any(n in key for n in (".lora_", *NEW_BRANCHES))
        ]
        own = {key: tensor for key, tensor in weights.items() if key.startswith("network.")}
        check_tensors(own, {base_name(key): state[key] for key in keys}, name)
        self.queued_weights = {key: weights[base_name(key)] for key in keys}
        if self.ema is not None:
            self.queued_weights |= {key.replace("network.", "ema.", 1): t for key, t in self.queued_weights.items()}
        # The weights expect their own scale of latents and actions. The cameras' scale follows the new data.
        for key, buffer in self.normalizer.named_buffers():
            if key.startswith(("latent", "action")) and f"normalizer.{key}" in weights:
                buffer.copy_(weights[f"normalizer.{key}"])

    def _read_wan(self, name: str | Path) -> tuple[dict[str, Tensor], dict[str, Any], str]:
        folder = locate(name, "transformer")
        sizes, weights = wan_arguments(folder), {f"network.{key}": t for key, t in read_weights(folder).items()}
        # Wan's latents come standardised.
        weights |= {"normalizer.latent_mean": torch.zeros(()), "normalizer.latent_std": torch.ones(())}
        return weights, sizes, "velocity"

    def _read_ours(self, name: str | Path) -> tuple[dict[str, Tensor], dict[str, Any], str]:
        checkpoint = read_checkpoint(name)
        check_header(checkpoint, self.pipeline, name)
        settings, origin = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY], checkpoint[KEY]["origin"]
        self.origin |= {key: origin[key] for key in ("vae", "text") if key in origin}
        sizes = {}
        if settings["network"]["class_path"] == class_path(WorldTransformer):
            # What it lacks in actions and cameras is left to the data.
            init_args = settings["network"]["init_args"]
            sizes = {key: value for key, value in init_args.items() if value or key not in _STEERING}
        return final_weights(checkpoint["state_dict"], settings), sizes, settings["prediction"]

    def _resize(self, name: str | Path, sizes: dict[str, Any]) -> None:
        """The starting weights decide the network's sizes. It is built empty, and filled once it has been sharded."""
        if type(self.network) is not WorldTransformer:
            return
        given = self.network.init_args
        differing = [f"{key} {value}" for key, value in sizes.items() if given[key] not in (None, value)]
        if self.trainer.is_global_zero and differing and self._network_was_given:
            warn(f"{name} decides the network's sizes, so it has {', '.join(differing)}.")
        self.origin["sized_by"] = str(name)
        new = {key: given[key] for key in _STEERING if key not in sizes}
        arguments: dict[str, Any] = given | dict.fromkeys(new) | sizes
        with torch.device("meta"):
            self.network = WorldTransformer(**arguments)
        self.network.init_args.update(new)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"inputs": vars(self.normalizer.inputs), "origin": self.origin}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint.get(KEY, {})
        if self.normalizer is None and "inputs" in header:
            self.adapt(DataSummary(Inputs(**header["inputs"])))
        if "inputs" in header and bool(checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].get("ema_decay")) != bool(self.ema):
            raise UserError("ema_decay cannot be turned on or off in a trained model. Start a new run with init_from.")
        super().on_load_checkpoint(checkpoint)
        if self._trainer is not None and self.trainer.state.fn in ("validate", "test") and self.trainer.is_global_zero:
            same = self.origin.get("cache") == header["origin"].get("cache")
            if same and (seen := set(self.origin.get("held_out", ())) & set(header["origin"].get("trained_on", ()))):
                warn(f"The model trained on {len(seen)} of the episodes that are scored, so they are not held out.")
        self._check_origin(header["origin"], _MEANING)
        self.origin = header["origin"] | self.origin

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        plain = dict.fromkeys(("lora_rank", "lora_alpha", "ema_decay", "init_from"))
        write_export(folder, checkpoint, final_weights(checkpoint["state_dict"], settings), settings | plain)
