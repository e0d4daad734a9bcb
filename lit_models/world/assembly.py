"""How a world model comes to fit its data: shapes, starting weights, frozen encoders and checkpoints."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..core.checkpoint import KEY, check_tensors, is_ours
from ..core.errors import UserError, warn
from ..core.module import TrainingModule
from ..core.pretrained import locate, read_weights
from ..encoding import Codec, TextEncoder, load_recorded_codec
from .batch import DataSummary, Inputs
from .cameras import Steps, typical_steps
from .normalizer import Normalizer
from .transformer import WorldTransformer
from .weights import NEW_BRANCHES, add_lora, base_name, final_weights, wan_arguments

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
            raise UserError("Captions need a text encoder, and none is recorded. Name one with text_encoder.")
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
        if self._init_from is not None and not is_ours(self._init_from) and self.normalizer is None:
            assert summary is not None
            self._start_from_wan(self._init_from, summary)
            self._init_from = None
        elif summary is not None:
            self.adapt(summary)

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
        if inputs.cameras:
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

    def _start_from_wan(self, name: str | Path, summary: DataSummary) -> None:
        """The folder decides the network's sizes. It is built empty, and filled once it has been sharded."""
        folder = locate(name, "transformer")
        sizes, given = wan_arguments(folder), getattr(self.network, "init_args", {})
        if self.trainer.is_global_zero and self.options.prediction != "velocity":
            warn(f"{name} predicts the velocity, and has to unlearn that for prediction: {self.options.prediction}.")
        differing = [f"{key} {value}" for key, value in sizes.items() if given.get(key) not in (None, value)]
        if self.trainer.is_global_zero and differing and self._network_was_given:
            warn(f"{name} decides the network's sizes, so it has {', '.join(differing)}.")
        self.origin["sized_by"] = str(name)
        kept = {key: given[key] for key in ("label_embedding", "action_dim", "action_labels", "prope") if key in given}
        with torch.device("meta"):
            self.network = WorldTransformer(**sizes, label_embedding=kept.pop("label_embedding", "table"))
        self.network.init_args.update(kept)
        # Wan's latents come standardised, and the pretrained weights expect just that scale.
        self.adapt(replace(summary, statistics={k: v for k, v in summary.statistics.items() if "latent" not in k}))
        self._start_from({f"network.{key}": tensor for key, tensor in read_weights(folder).items()}, name, NEW_BRANCHES)

    def load_initial_weights(self, checkpoint: Mapping[str, Any], name: object) -> None:
        self._check_origin(checkpoint[KEY]["origin"])
        weights = final_weights(checkpoint["state_dict"], checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY])
        self._start_from(weights, name, ())

    def _start_from(self, weights: Mapping[str, Tensor], name: object, new: Sequence[str]) -> None:
        """Queue plain weights for the network and its average. Only LoRA and the `new` layers may be absent."""
        kinds = {key.partition(".")[0] for key in weights}
        state = {key: tensor for key, tensor in self.state_dict().items() if key.partition(".")[0] in kinds}
        keys = [key for key in state if base_name(key) in weights or not any(n in key for n in (".lora_", *new))]
        check_tensors(weights, {base_name(key): state[key] for key in keys}, name)
        self.queued_weights = {key: weights[base_name(key)] for key in keys}
        if self.ema is not None:
            self.queued_weights |= {key.replace("network.", "ema.", 1): t for key, t in self.queued_weights.items()}

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"inputs": vars(self.normalizer.inputs), "origin": self.origin}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint.get(KEY, {})
        if self.normalizer is None and "inputs" in header:
            self.adapt(DataSummary(Inputs(**header["inputs"])))
        super().on_load_checkpoint(checkpoint)
        self._check_origin(header["origin"], _MEANING)
        self.origin = header["origin"] | self.origin

    @classmethod
    def for_export(cls, checkpoint: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        plain = dict.fromkeys(("lora_rank", "lora_alpha", "ema_decay", "init_from"))
        return final_weights(checkpoint["state_dict"], settings), settings | plain
