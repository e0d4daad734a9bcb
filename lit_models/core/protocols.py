"""What a network or a data module can declare to the shared training code. Each of these is optional."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from torch import nn


@runtime_checkable
class HasInitArgs(Protocol):
    """A network that records its constructor's arguments, so that a checkpoint can rebuild it."""

    init_args: dict[str, Any]


@runtime_checkable
class WrapsNetwork(Protocol):
    """An adapter. A checkpoint records the class of the network that it wraps."""

    wrapped_class_path: str


@runtime_checkable
class HasStoredFiles(Protocol):
    """A submodule whose Hugging Face config or tokenizer files, keyed by name, are copied into checkpoints."""

    stored_files: dict[str, str]


@runtime_checkable
class HasCompiledBlocks(Protocol):
    """A network that names the modules to compile, in place of its repeated blocks."""

    compiled_blocks: Sequence[nn.Module]


@runtime_checkable
class HasCompiledMethods(Protocol):
    """A block whose `forward` takes a KV cache of changing length. Only these methods are compiled."""

    compiled_methods: Sequence[str]


@runtime_checkable
class HasHiddenLayers(Protocol):
    """A network that lists the layers outside its repeated blocks that Muon may train, without its output layers."""

    @property
    def hidden_layers(self) -> Sequence[nn.Module]: ...


@runtime_checkable
class HasForwardMethods(Protocol):
    """A network that is run through these methods, around which FSDP2 then all-gathers as it does around `forward`."""

    forward_methods: Sequence[str]


@runtime_checkable
class GathersInBf16(Protocol):
    """A network that says whether FSDP2 may all-gather its blocks' weights in bf16, under `bf16-mixed`."""

    gathers_in_bf16: bool


@runtime_checkable
class FeedsPipeline(Protocol):
    """A data module made for one pipeline, or for several. Modules of other pipelines refuse it."""

    pipeline: str | tuple[str, ...]
