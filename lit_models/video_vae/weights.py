"""Putting a `VideoVAE`'s networks together: from arguments, from another run or Wan's weights, and for export."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.blocks import checkpoint_activations
from ..core.checkpoint import KEY, check_header, check_tensors, fingerprint, write_diffusers_export, write_export
from ..core.errors import UserError, warn
from ..core.module import TrainingModule
from ..core.networks import build, describe
from ..core.pretrained import rename
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .losses import LeCam, Likelihood
from .perceptual import Perceptual
from .wan import NAMES, WanAutoencoder, adapted, diffusers_config
from .wan_weights import WanWeights, read_vae

_TRAINING_ONLY = {"disc_weight": 0.0, "lecam_weight": 0.0, "learn_logvar": False, "activation_checkpointing": False}
_TRAINING_ONLY |= dict.fromkeys(("discriminator", "ema_decay", "init_from"))  # type: ignore[arg-type]


def _part(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): tensor for key, tensor in state.items() if key.startswith(f"{name}.")}


def _weights_in_use(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return _part(state, "ema") or _part(state, "network")


class VAEAssembly(TrainingModule):
    """The parts of a `VideoVAE`, and where their weights come from and go."""

    pipeline = "video_vae"
    network_arguments = ("network", "discriminator")
    validation_psnr: float | None = None
    """`val/psnr` at the last validation of `fit`. `cache` compares it with the PSNR on the pictures that it encodes."""

    def assemble(self, network: nn.Module | None, discriminator: nn.Module | None) -> None:
        hp = self.options
        self._built_here = not isinstance(network, nn.Module) or "_instantiator" in self.hparams
        self._network_was_given, self._origin = network is not None, dict[str, str]()
        self._adopt(LightAutoencoder() if network is None else build(network, "network"))
        self.likelihood = Likelihood(hp.logvar, hp.learn_logvar)
        self.discriminator: Any = None
        if hp.disc_weight > 0:
            self.discriminator = PatchDiscriminator(16, 2) if discriminator is None else discriminator
            self.discriminator = build(self.discriminator, "discriminator")
        self.lecam = LeCam() if hp.disc_weight > 0 and hp.lecam_weight > 0 else None
        self.perceptual: Perceptual | None = None

    def _adopt(self, network: nn.Module) -> None:
        self.network: Any = adapted(network)
        if lacking := [
            key for key in ("encoder", "decoder", "time_stride", "space_stride") if not hasattr(self.network, key)
        ]:
            raise UserError(f"The network {type(network).__name__} has no {lacking[0]}. See docs/video_vae.md.")
        if not hasattr(self.network.decoder, "last_layer"):
            raise UserError(f"The decoder of {type(network).__name__} has no last_layer. See docs/video_vae.md.")
        self.ema: Any = copy.deepcopy(self.network).requires_grad_(False) if self.options.ema_decay else None
        if self.options.freeze_encoder:
            self.network.encoder.requires_grad_(False)
        if self.options.activation_checkpointing:
            checkpoint_activations(self.network)

    @property
    def autoencoder(self) -> Any:
        """The network that encodes, decodes and is exported: the averaged one, if there is one."""
        self.load_pending_weights()
        return self.network if self.ema is None else self.ema

    def fingerprint(self) -> str:
        """A digest of the encoder, which alone decides the latents."""
        return fingerprint(self.autoencoder.encoder.state_dict())

    def sharded_networks(self) -> list[nn.Module]:
        if self.trainer.state.fn == "predict":  # Each rank has files of its own length, so they cannot keep in step.
            return []
        halves = [half for net in (self.network, self.ema) if net is not None for half in (net.encoder, net.decoder)]
        others = self.discriminator, self.likelihood if self.options.learn_logvar else None
        return halves + [network for network in others if network is not None]

    def adapt_to_data(self) -> None:
        hp, stage = self.options, self.trainer.state.fn
        if (
            hp.freeze_encoder
            and (self._built_here or self.built_from_config)
            and not self._restored
            and hp.init_from is None
        ):
            raise UserError("freeze_encoder would keep a random encoder. Give a trained VAE with --model.init_from.")
        in_loss = hp.perceptual_weight > 0 and stage != "predict"
        if hp.perceptual != "none" and self.perceptual is None and (in_loss or stage == "test"):
            try:
                self.perceptual = Perceptual(hp.perceptual)
            except UserError as error:
                if in_loss:
                    raise UserError(f"{error} Choose another --model.perceptual: lpips, resnet or none.") from error
                warn(f"{error} The perceptual distance is not scored.")

    def load_initial_weights(self, name: str | Path) -> None:
        """Take the autoencoder, averaged if it was, and whichever other parts both runs have."""
        found = read_vae(name)
        if isinstance(found, WanWeights):
            state = {f"network.{rename(key, NAMES)}": tensor for key, tensor in found.tensors.items()}
            self._become_wan(found.config, name)
        else:
            check_header(found, self.pipeline, name)
            state, network = found["state_dict"], found[self.CHECKPOINT_HYPER_PARAMS_KEY]["network"]
            if network["class_path"] == WanAutoencoder.stands_for:
                self._become_wan(network["init_args"], name)
        for network in filter(None, (self.network, self.ema)):
            check_tensors(_weights_in_use(state), network.state_dict(), name)
            network.load_state_dict(_weights_in_use(state))
        for key in ("discriminator", "likelihood", "lecam"):
            part, weights = getattr(self, key), _part(state, key)
            if part is not None and weights and part.state_dict():
                if {k: t.shape for k, t in weights.items()} == {k: t.shape for k, t in part.state_dict().items()}:
                    part.load_state_dict(weights)
                else:
                    warn(f"{name} has another kind of {key}, so this one starts untrained.")

    def _become_wan(self, config: Mapping[str, Any], name: str | Path) -> None:
        """Wan's weights bring their network with them."""
        from diffusers import AutoencoderKLWan

        before = describe(self.network)
        with torch.device("meta"):
            vae = AutoencoderKLWan.from_config(dict(config))
        self._adopt(vae.to_empty(device="cpu"))
        self._origin = {"sized_by": str(name)}
        if self._network_was_given and before != describe(self.network) and self.stage and self.global_rank == 0:
            warn(f"{name} decides the network, so it is Wan's at that size, and not the one that was given.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"origin": self._origin, "validation_psnr": self.validation_psnr}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        saved, self._origin = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY], checkpoint[KEY]["origin"]
        self.validation_psnr = checkpoint[KEY].get("validation_psnr")
        for name in ("ema_decay", "learn_logvar", "lecam_weight", "disc_weight"):
            if bool(saved[name]) != bool(self.hparams[name]):
                raise UserError(
                    f"{name} cannot be turned on or off in a trained model. Start a new run with init_from."
                )
        if self._origin and not self._network_was_given and not isinstance(self.network, WanAutoencoder):
            self._adopt(build(saved["network"], "network"))
        super().on_load_checkpoint(checkpoint)

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """A checkpoint, an export, or Wan's VAE as a file, a diffusers folder or a Hub name, in evaluation mode."""
        found = read_vae(path)
        if not isinstance(found, WanWeights):
            return cls.from_content(found, path)
        module = cls(disc_weight=0)  # type: ignore[call-arg]
        module.load_initial_weights(path)
        return module.eval()

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        """Write the autoencoder alone. Wan's becomes a folder that diffusers loads."""
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY] | _TRAINING_ONLY
        weights = {f"network.{key}": tensor for key, tensor in _weights_in_use(checkpoint["state_dict"]).items()}
        if settings["network"]["class_path"] != WanAutoencoder.stands_for:
            write_export(folder, checkpoint, weights, settings)
            return

        def diffusers_name(key: str) -> str:
            return rename(key.removeprefix("network."), NAMES, back=True)

        config = diffusers_config(settings["network"]["init_args"])
        write_diffusers_export(folder, checkpoint, weights, settings, config, diffusers_name)
