"""Validating `WorldModel`'s arguments before any data is read."""

from typing import Any, get_args

from torch import nn

from ..core.errors import UserError, require_at_least, require_choice
from .context.retrieval import COVERING_FRAMES
from .networks.unet import WorldUNet
from .networks.warping import WarpingNetwork
from .objectives.flow import Prediction


def check_options(hp: Any, network: nn.Module, has_weights: bool) -> None:
    """`hp` holds the arguments as attributes, and `has_weights` says whether `init_from` is given."""
    counts = "chunk_latent_num", "memory_window_size", "recent_chunks", "sampling_steps", "total_steps"
    require_at_least(1, **{name: getattr(hp, name) for name in (*counts, "self_forcing_chunks")})
    scales = "sigma_shift", "sampling_shift", "overlap_radius"
    require_at_least(0.01, **{name: getattr(hp, name) for name in scales})
    require_choice("prediction", hp.prediction, get_args(Prediction))
    require_choice("sigma_distribution", hp.sigma_distribution, ("uniform", "logit_normal", "pure_noise"))
    require_choice("memory_selection", hp.memory_selection, ("window", "overlap", "coverage"))
    require_choice("latent_mode", hp.latent_mode, (None, "frames", "clip"))
    require_at_least(1e-6, huber_delta=hp.huber_delta)
    require_at_least((hp.recent_chunks + 3) * hp.chunk_latent_num, max_memory_frames=hp.max_memory_frames)
    require_choice("perceptual", hp.perceptual, ("resnet", "lpips", "none"))
    if hp.memory_noise is not None and not 0 <= hp.memory_noise[0] <= hp.memory_noise[1] <= 1:
        raise UserError(f"memory_noise is {list(hp.memory_noise)}; give a lowest and a highest level in [0,1].")
    if hp.lora_rank and not has_weights:
        raise UserError("LoRA would freeze a network of random weights. Give init_from, or leave lora_rank out.")
    if hp.patch_loss_share and hp.prediction != "clean":
        raise UserError("patch_loss_share compares pictures, so it needs prediction: clean.")
    layout = hp.chunk_latent_num, hp.lone_first_frame, hp.prediction, hp.memory_selection
    if isinstance(network, WorldUNet) and (hp.lora_rank or layout != (1, True, "clean", "window")):
        raise UserError(
            "WorldUNet needs chunk_latent_num: 1, lone_first_frame: true, prediction: clean and "
            "memory_selection: window, and takes no LoRA. Start from --config world/robot."
        )
    if hp.memory_selection == "coverage" and layout[:2] != (1, True):
        raise UserError("memory_selection: coverage needs chunk_latent_num: 1 and lone_first_frame: true.")
    if isinstance(network, WarpingNetwork):
        recent = network.init_args["frames"] - COVERING_FRAMES
        if hp.lora_rank or hp.action_dropout or (*layout[2:], hp.recent_chunks) != ("clean", "coverage", recent):
            raise UserError(
                f"WarpingNetwork needs prediction: clean, memory_selection: coverage and recent_chunks: {recent} (its "
                "frames less 2), and takes no LoRA and no action_dropout. Start from --config world/rooms."
            )
