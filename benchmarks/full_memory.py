"""Each `full` preset's memory on a GPU, calculated: one step runs on fake tensors, which have sizes and no data.

The state is the weights, their gradients and AdamW's two moments, in float32. The activations are the peak of what the
step allocates beyond that, in bf16-mixed. The allocator's slack, kernels' workspaces and CUDA's own memory come on top.
"""

import json
import weakref
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torchvision
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from measure import real_or_tiny
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from world_setup import clip, full_distiller, full_preset

from litloom import lit_models
from litloom.configs import presets
from litloom.lit_models.core.training.blocks import repeated_blocks
from litloom.lit_models.detector import encoders
from litloom.lit_models.video_vae.perceptual import Perceptual
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary

GIB = 2**30
RANKS = 8
DEPTHS = real_or_tiny((3, 4), (1, 2))
"""The world model's figures are linear in its depth, and its thirty layers would take a quarter of an hour."""
SMALL_VAE = {"class_path": "CausalAutoencoder", "init_args": {"widths": [8, 8, 8, 8], "groups": 4}}


class Peak(TorchDispatchMode):
    """The most bytes that new storages hold at once."""

    def __init__(self, existing) -> None:
        super().__init__()
        self.known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self.now = 0
        self.most = 0

    def free(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if kwargs is None:
            kwargs = {}
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage not in self.known:
                self.known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.most = max(self.most, self.now)
        return result


def full_config(name: str) -> dict:
    return yaml.safe_load(presets()[f"{name}/full"].read_text())


def build(name: str, **changes):
    """The preset's module, and its data's settings."""
    config = full_config(name)
    module_class = getattr(lit_models, config["model"]["class_path"])
    parser = LightningArgumentParser()
    parser.add_class_arguments(module_class)
    arguments = parser.instantiate(parser.parse_object(config["model"]["init_args"] | changes))
    return module_class(**arguments), config["data"].get("init_args", {})


def video_vae():
    sizes = real_or_tiny({}, {"network": SMALL_VAE})
    vae, data = build("video_vae", disc_start=0, disc_warmup=0, **sizes)
    untrained = torchvision.models.vgg16
    with patch("torchvision.models.vgg16", lambda **_: untrained()):
        vae.perceptual = Perceptual("lpips")
    shape = data["batch_size"], 3, data["clip_frames"], data["height"], data["height"]
    return vae, lambda: {"video": torch.empty(shape)}


def world(layers: int, preset=full_preset, batch_size: int | None = None, **changes):
    with torch.device("meta"):
        model, data = preset({"num_layers": layers}, **changes)
    if batch_size is None:
        batch_size = data["batch_size"]
    frames = real_or_tiny(data["clip_frames"], 8)
    example = clip(frames, batch_size, text_dim=4096, device="cpu")
    with torch.device("meta"):
        model.adapt(DataSummary(InputSpec.of(example)))
    model.configure_model()
    return model, lambda: {key: torch.empty(value.shape, dtype=value.dtype) for key, value in example.items()}


def memory_lm():
    model, data = build("memory_lm")
    rows = round(data["batch_size"] / (1 - model.options.memory_sample_ratio))
    model.training_step = lambda ids, _: model(ids, ids, in_order=True, return_logits=False)["loss"].backward()
    return model, lambda: torch.empty(rows, model.network.window, dtype=torch.long)


def detector():
    from transformers import RobertaConfig, RobertaModel

    # roberta-base's sizes, so that nothing is downloaded.
    layers = real_or_tiny(12, 1)
    config = RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1, num_hidden_layers=layers)
    encoder = RobertaModel(config)
    tokenizer = SimpleNamespace()
    with patch.multiple(encoders, load_model=lambda *_, **__: (encoder, {}), load_tokenizer=lambda _: (tokenizer, {})):
        model, _ = build("detector")
    model.training_step = lambda ids, _: model.network(ids, ids, ids > 0).sum().backward()
    return model, lambda: torch.empty(32, model.options.max_tokens, dtype=torch.long)


def replace_tensors(module: torch.nn.Module) -> None:
    """Make every parameter and buffer anew, which under `FakeTensorMode` makes it fake."""
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False):
            setattr(part, name, torch.nn.Parameter(torch.empty(parameter.shape), parameter.requires_grad))
        for name, buffer in part.named_buffers(recurse=False):
            setattr(part, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def do_without_trainer(module: lit_models.TrainingModule) -> None:
    module.noise = lambda _, *shapes, **__: [torch.empty(shape) for shape in shapes]
    module.add_gradients = lambda loss, *_, **__: loss.backward()
    module.finish_batch = lambda *_, **__: None
    module.loss_scale = lambda: torch.ones(())


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def calculate(make) -> dict[str, float]:
    module, batch = make()
    do_without_trainer(module)
    with FakeTensorMode(allow_non_fake_inputs=True):
        replace_tensors(module)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in trained]
        existing = [*module.parameters(), *module.buffers(), *gradients]
        with Peak(existing) as peak, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            module.training_step(batch(), 0)
    weights = total_bytes(module.parameters())
    state = weights + 3 * total_bytes(trained)
    blocks = [total_bytes(block.parameters()) for block in repeated_blocks(module)]
    # FSDP2 holds whole, with their gradients, the block that runs, the next one, and what is in no block.
    gathered = 2 * (2 * max(blocks) + weights - sum(blocks))
    activations = peak.most + total_bytes(module.buffers())
    return {
        "million_parameters": sum(parameter.numel() for parameter in module.parameters()) / 1e6,
        "state_gib": state / GIB,
        "activations_gib": activations / GIB,
        "ddp_gib": (state + activations) / GIB,
        f"fsdp_{RANKS}_gib": (state / RANKS + gathered + activations) / GIB,
    }


def extrapolate_world(**changes) -> dict[str, float]:
    network = full_config("world")["model"]["init_args"]["network"]
    fewer, more = DEPTHS
    further_layers = network["init_args"]["num_layers"] - fewer
    shallow = calculate(partial(world, fewer, **changes))
    deeper = calculate(partial(world, more, **changes))
    return {key: shallow[key] + further_layers * (deeper[key] - shallow[key]) for key in shallow}


def main() -> None:
    results = {
        "video_vae": calculate(video_vae),
        "memory_lm": calculate(memory_lm),
        "detector": calculate(detector),
        "world": extrapolate_world(),
        "world_chunked": extrapolate_world(layerwise=False),
        "world_lora": extrapolate_world(lora_rank=32, batch_size=8),
    }
    first_stage = {"preset": full_distiller}
    second_stage = {"preset": full_distiller, "consistency_steps": 0, "critic_updates": 1}
    results |= {
        "distill_consistency": extrapolate_world(**first_stage),
        "distill_dmd": extrapolate_world(**second_stage),
        "distill_lora_consistency": extrapolate_world(**first_stage, lora_rank=32),
        "distill_lora_dmd": extrapolate_world(**second_stage, lora_rank=32),
    }
    report = {"calculated": True}
    for name, figures in results.items():
        report[name] = {key: round(value, 1) for key, value in figures.items()}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
