"""Settings of a `VideoVAE` that cannot do what they seem to ask for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError, warn

if TYPE_CHECKING:
    from .module import VideoVAE


def require_one_loss(vae: "VideoVAE") -> None:
    """Refuse the parts that another module's training loop would silently leave untrained."""
    if vae.discriminator is not None:
        raise UserError(
            "This VideoVAE has a discriminator, which needs a loss and an optimiser of its own. Make it with "
            "disc_weight=0 to train on loss(), or give it to Trainer.fit to keep the adversarial term."
        )
    if vae.ema is not None:
        raise UserError(
            "This VideoVAE encodes with its EMA, which your training loop would never update. Make it with "
            "ema_decay=None, and average the weights with Lightning's WeightAveraging."
        )


def warn_of_unused_discriminator(vae: "VideoVAE", max_steps: int) -> None:
    adversarial_start = vae.options.disc_start + vae.options.disc_warmup
    if vae.discriminator is not None and 0 < max_steps <= adversarial_start:
        warn(
            f"The adversarial loss counts from update {adversarial_start} on, and the run ends at "
            f"{max_steps}. Lower --model.disc_start, or set --model.disc_weight 0."
        )


def require_same_parts(saved: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Refuse to resume with a change to one of the options that add weights to the module."""
    for name in ("ema_decay", "learn_logvar", "lecam_weight", "disc_weight"):
        if bool(saved[name]) != bool(options[name]):
            raise UserError(f"{name} cannot be turned on or off in a trained model. Start a new run with init_from.")
