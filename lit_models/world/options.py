"""Completing and validating `WorldModel`'s arguments, and gathering them for its loss, optimiser and sampler."""

from collections.abc import Mapping
from typing import Any, get_args

from torch import nn

from ..core.errors import UserError, require_at_least, require_choice
from ..core.optimizer import MuonLayers, OptimizerConfig
from ..core.training.schedules import Schedule
from .batch import InputSpec
from .context.chunks import Chunking
from .context.noise import ContextNoise
from .context.retrieval import Retrieval
from .data.normalizer import Normalizer
from .data.unread import KNOWN_KEYS
from .inference.sampling import Guidance, Sampler, SamplingMethod
from .networks.interface import WorldNetwork
from .networks.kv_cached import as_world_network
from .objectives.loss import WorldLoss
from .objectives.objective import FlowMatching, Objective, Prediction, Regression, SigmaDistribution

DEFAULTS = {
    "chunk_latent_num": 4,
    "lone_first_frame": False,
    "prediction": "velocity",
    "memory_selection": "window",
    "recent_chunks": 3,
}
"""The values of the arguments that are None, where the network requires none."""


def settings_for(network: WorldNetwork, name: str, given: Mapping[str, Any], has_features: bool) -> dict[str, Any]:
    """Return the values of the arguments that a network may decide, and refuse any that it cannot work with."""
    _require_forward_is_called(network)
    required = network.required_settings()
    if not network.samples:
        required = {**required, "prediction": "clean"}
    defaults = dict(DEFAULTS)
    if has_features:  # Their channels would soon give a token more noise than a network can pass through.
        defaults["prediction"] = "clean"
    settings = {key: given[key] for key in defaults}
    for key, default in defaults.items():
        if settings[key] is None:
            settings[key] = required.get(key, default)
    chosen = {**given, **settings}
    for key, value in required.items():
        if key not in chosen:
            raise UserError(f"{name} requires the setting {key}, which WorldModel does not have.")
        if chosen[key] != value:
            raise UserError(
                f"{name} needs {key}: {value}, and it is {chosen[key]}. Leave it out, or if a preset sets it, give "
                f"--model.{key} {value}."
            )
    if given["lora_rank"] and network.lora_targets is None:
        raise UserError(f"{name} takes no LoRA. Leave lora_rank out.")
    return settings


def _require_forward_is_called(network: WorldNetwork) -> None:
    """Refuse a subclass whose only change is a `forward` that neither `update` nor `predict` knows of."""
    if not network.forward_methods:
        return
    for cls in type(network).__mro__:
        if "update" in vars(cls) or "predict" in vars(cls):
            return
        if "forward" in vars(cls):
            raise UserError(f"{cls.__name__} defines forward, which is never called. Override update or predict.")


def check_options(hp: Any, has_weights: bool) -> None:
    """`hp` holds the arguments as attributes, and `has_weights` says whether `init_from` is given."""
    counts = "chunk_latent_num", "memory_window_size", "recent_chunks", "sampling_steps", "total_steps"
    require_at_least(1, **{name: hp[name] for name in (*counts, "self_forcing_chunks")})
    scales = "sigma_shift", "sampling_shift", "overlap_radius"
    require_at_least(0.01, **{name: hp[name] for name in scales})
    require_choice("prediction", hp.prediction, get_args(Prediction))
    require_choice("sigma_distribution", hp.sigma_distribution, get_args(SigmaDistribution))
    require_choice("sampling_method", hp.sampling_method, get_args(SamplingMethod))
    require_choice("memory_selection", hp.memory_selection, ("window", "overlap", "coverage"))
    require_choice("muon_layers", hp.muon_layers, get_args(MuonLayers))
    require_choice("latent_mode", hp.latent_mode, (None, "frames", "clip"))
    require_at_least(0, latent_zoom=hp.latent_zoom, latent_distractors=hp.latent_distractors)
    require_at_least(1e-6, huber_delta=hp.huber_delta, cauchy_delta=hp.cauchy_delta)
    require_at_least((hp.recent_chunks + 3) * hp.chunk_latent_num, max_memory_frames=hp.max_memory_frames)
    require_choice("perceptual", hp.perceptual, ("resnet", "lpips", "none"))
    if hp.memory_noise is not None and not 0 <= hp.memory_noise[0] <= hp.memory_noise[1] <= 1:
        raise UserError(f"memory_noise is {list(hp.memory_noise)}; give a lowest and a highest level in [0,1].")
    if hp.lora_rank and not has_weights:
        raise UserError("LoRA would freeze a network of random weights. Give init_from, or leave lora_rank out.")
    if hp.patch_loss_share and hp.prediction != "clean":
        raise UserError("patch_loss_share compares pictures, so it needs prediction: clean.")
    if hp.memory_selection == "coverage" and (hp.chunk_latent_num != 1 or not hp.lone_first_frame):
        raise UserError("memory_selection: coverage needs chunk_latent_num: 1 and lone_first_frame: true.")


def check_feature_names(names: Any) -> None:
    if names is None:
        return
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise UserError(f"features is {names!r}. Give a list of the batch's keys, such as ['state'].")
    for name in names:
        if name in KNOWN_KEYS:
            raise UserError(f"features has {name!r}, which means something else in a WorldBatch. Use another key.")
    if len(set(names)) < len(names):
        raise UserError(f"features is {list(names)}, which has a name twice.")


def loss_of(hp: Any, network: WorldNetwork) -> WorldLoss:
    objective: Objective = Regression()
    if network.samples:
        objective = FlowMatching(hp.prediction, hp.sigma_distribution, hp.sigma_shift, hp.sampling_shift)
    retrieval = None
    if hp.memory_selection != "window":
        retrieval = Retrieval(hp.recent_chunks, hp.overlap_radius, hp.memory_selection, hp.max_memory_frames)
    window = hp.memory_window_size if hp.select_window_out_flag else None
    return WorldLoss(
        objective=objective,
        chunking=Chunking(hp.chunk_latent_num, window, hp.lone_first_frame, retrieval),
        context_noise=ContextNoise(hp.clean_timestep, hp.memory_noise),
        sigma_per_chunk=hp.sigma_per_chunk,
        caption_dropout=hp.caption_dropout,
        action_dropout=hp.action_dropout,
        latent_jitter=hp.latent_jitter,
        latent_shift=hp.latent_shift,
        patch_loss_share=hp.patch_loss_share,
        huber_delta=hp.huber_delta,
        cauchy_delta=hp.cauchy_delta,
        latent_zoom=hp.latent_zoom,
        latent_distractors=hp.latent_distractors,
    )


def optimizer_config_of(hp: Any, network: nn.Module, total_steps: int) -> OptimizerConfig:
    return OptimizerConfig(
        network=network,
        schedule=Schedule("linear", hp.warmup_steps, total_steps, hp.min_lr_ratio),
        lr=hp.lr,
        muon_lr=hp.muon_lr,
        betas=hp.betas,
        weight_decay=hp.weight_decay,
        gradient_clip_val=hp.gradient_clip_val,
        muon_layers=hp.muon_layers,
    )


def sampler_of(
    hp: Any, loss: WorldLoss, network: nn.Module, normalizer: Normalizer, steps: int | None, guidance: float | None
) -> Sampler:
    """`steps` and `guidance` default to the model's."""
    require_at_least(1, steps=steps)
    return Sampler(
        network=network,
        objective=loss.objective,
        chunking=loss.chunking,
        context_noise=loss.context_noise,
        normalizer=normalizer,
        sigmas=loss.objective.sampling_sigmas(steps or hp.sampling_steps),
        guidance=guidance_of(hp, as_world_network(network), normalizer.inputs, guidance),
        method=hp.sampling_method,
    )


def guidance_of(hp: Any, network: WorldNetwork, inputs: InputSpec, scale: float | None) -> Guidance:
    """Return guidance at this scale, by default the model's. It drops the conditions that training dropped out."""
    if scale is None:
        scale = hp.guidance
    require_at_least(0, guidance=scale)
    if scale != 1 and hp.sampling_method == "consistency":
        raise UserError("A distilled model has its teacher's guidance built in. Leave guidance out.")
    knows_empty_prompt = hp.caption_dropout > 0 or network.knows_empty_prompt
    drops_text = inputs.text_dim > 0 and knows_empty_prompt
    drops_actions = hp.action_dropout > 0 and (inputs.has_actions or inputs.cameras)
    if scale != 1 and not drops_text and not drops_actions:
        raise UserError("Guidance needs a model that was trained with caption_dropout or action_dropout. Use 1.")
    return Guidance(scale, drops_text, drops_actions)
