"""Each `full` preset's memory on a GPU, calculated: one step runs on fake tensors, which have sizes and no data.

The state is the weights, their gradients and AdamW's two moments, in float32. The activations are the peak of what the
step allocates beyond that, in bf16-mixed. The allocator's slack, kernels' workspaces and CUDA's own memory come on top.
"""

import json
import weakref
from functools import partial
from unittest.mock import patch

import torch
import torchvision
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from world_setup import clip, full_preset

from litloom import lit_models
from litloom.configs import presets
from litloom.lit_models.core.training.blocks import repeated_blocks
from litloom.lit_models.detector import encoders
from litloom.lit_models.video_vae.perceptual import Perceptual
from litloom.lit_models.world.batch import InputSpec
from litloom.lit_models.world.data.summary import DataSummary

GIB, RANKS = 2**30, 8


class Peak(TorchDispatchMode):
    """The most bytes that new storages hold at once."""

    def __init__(self, existing) -> None:
        super().__init__()
        self.known, self.now, self.most = weakref.WeakSet(t.untyped_storage() for t in existing), 0, 0

    def free(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage not in self.known:
                self.known.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.most = max(self.most, self.now)
        return result


def build(name: str, **changes):
    config = yaml.safe_load(presets()[f"{name}/full"].read_text())
    parser = LightningArgumentParser()
    parser.add_class_arguments(getattr(lit_models, config["model"]["class_path"]))
    arguments = parser.instantiate(parser.parse_object(config["model"]["init_args"] | changes))
    return getattr(lit_models, config["model"]["class_path"])(**arguments), config["data"].get("init_args", {})


def video_vae():
    vae, data = build("video_vae", disc_start=0, disc_warmup=0)
    untrained = torchvision.models.vgg16
    with patch("torchvision.models.vgg16", lambda **_: untrained()):
        vae.perceptual = Perceptual("lpips")
    return vae, lambda: {"video": torch.empty(data["batch_size"], 3, data["clip_frames"], *[data["height"]] * 2)}


def world(layers: int, batch_size: int | None = None, **changes):
    with torch.device("meta"):
        model, data = full_preset({"num_layers": layers}, **changes)
    example = clip(data["clip_frames"], batch_size or data["batch_size"], text_dim=4096, device="cpu")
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
    encoder = RobertaModel(RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1))
    tokenizer = type("Unused", (), {})()
    with patch.multiple(encoders, load_model=lambda *_, **__: (encoder, {}), load_tokenizer=lambda _: (tokenizer, {})):
        model, _ = build("detector")
    model.training_step = lambda ids, _: model.network(ids, ids, ids > 0).sum().backward()
    return model, lambda: torch.empty(32, model.options.max_tokens, dtype=torch.long)


def calculate(make) -> dict[str, float]:
    module, batch = make()
    with FakeTensorMode(allow_non_fake_inputs=True):
        for part in module.modules():
            for name, p in part.named_parameters(recurse=False):
                setattr(part, name, torch.nn.Parameter(torch.empty(p.shape), p.requires_grad))
            for name, b in part.named_buffers(recurse=False):
                setattr(part, name, torch.empty(b.shape, dtype=b.dtype))
        trained = [p for p in module.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        module.noise = lambda _, *shapes: [torch.empty(shape) for shape in shapes]
        module.add_gradients, module.finish_batch = lambda loss, **_: loss.backward(), lambda *_, **__: None
        module.loss_scale = lambda: torch.ones(())
        existing = [*module.parameters(), *module.buffers(), *(p.grad for p in trained)]
        with Peak(existing) as peak, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            module.training_step(batch(), 0)
    state = sum(t.nbytes for t in module.parameters()) + 3 * sum(p.nbytes for p in trained)
    sizes = [sum(p.nbytes for p in block.parameters()) for block in repeated_blocks(module)]
    # FSDP2 holds whole, with their gradients, the block that runs, the next one, and what is in no block.
    gathered = 2 * (2 * max(sizes) + sum(p.nbytes for p in module.parameters()) - sum(sizes))
    rest = peak.most + sum(buffer.nbytes for buffer in module.buffers())
    figures = {
        "state": state,
        "activations": rest,
        "ddp": state + rest,
        f"fsdp_{RANKS}": state / RANKS + gathered + rest,
    }
    millions = sum(p.numel() for p in module.parameters()) / 1e6
    return {"million_parameters": millions} | {f"{key}_gib": value / GIB for key, value in figures.items()}


def main() -> None:
    results = {make.__name__: calculate(make) for make in (video_vae, memory_lm, detector)}
    # Every figure is linear in the depth, and thirty layers of fake tensors would take a quarter of an hour.
    depth = yaml.safe_load(presets()["world/full"].read_text())["model"]["init_args"]["network"]["init_args"][
        "num_layers"
    ]
    lora = {"lora_rank": 32, "batch_size": 8}
    for name, changes in {"world": {}, "world_chunked": {"layerwise": False}, "world_lora": lora}.items():
        three, four = (calculate(partial(world, layers, **changes)) for layers in (3, 4))
        results[name] = {key: three[key] + (depth - 3) * (four[key] - three[key]) for key in three}
    rounded = {name: {key: round(value, 1) for key, value in figures.items()} for name, figures in results.items()}
    print(json.dumps({"calculated": True, **rounded}))


if __name__ == "__main__":
    main()
