"""A pretend accelerator: tensors that say they are on the meta device, and compute on the CPU.

A whole run therefore works on it. It refuses what CUDA refuses, and notes what would make the host wait for CUDA.
"""

import contextlib
import functools
import traceback
from pathlib import Path
from unittest.mock import patch

import torch
import torchgen
import yaml
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

aten, DEVICE, HOST = torch.ops.aten, torch.device("meta"), torch.device("cpu")
FLAGS = "--trainer.accelerator", DEVICE.type
DETERMINISTIC = *FLAGS, "--trainer.deterministic", "true"
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
TAKE_HOST_SCALARS = aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_
"""Like pointwise operators, these accept a tensor of no dimensions from the host."""
PRODUCTS = aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.convolution
NOT_DETERMINISTIC = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
    *("max_unpool2d", "max_unpool3d", "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward"),
    *("upsample_trilinear3d_backward", "_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward"),
    *("nll_loss2d_forward", "_ctc_loss_backward", "put", "put_", "histc"),
}
"""What the documentation of `torch.use_deterministic_algorithms` says raises on CUDA, whatever the arguments."""


def is_deterministic(func, args):
    name = func.overloadpacket.__name__
    if name == "bincount":
        return len(args) < 2 or args[1] is None
    if name in ("median", "nanmedian"):
        return len(args) == 1
    if name.startswith("scatter_reduce"):
        return args[4] != "prod"
    if name == "_embedding_bag_backward":
        return args[8] != 2  # The mode "max".
    return name not in NOT_DETERMINISTIC


@functools.cache
def missing_on_apple():
    """The operators that torch's own table gives a kernel for CUDA and none for MPS, and those that it added late."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader)}
    missing = {"grid_sampler_2d_backward"}
    for name, entry in entries.items():
        delegate = entries.get(entry.get("structured_delegate"), {})
        backends = ",".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())]).replace(" ", "").split(",")
        if "CUDA" in backends and not any(backend == "MPS" or "Composite" in backend for backend in backends):
            missing.add(name)
    return missing


class Accelerator(CPUAccelerator):
    """What `--device meta` selects."""

    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE]


def pinned(tensor, *_):
    """CUDA copies into memory of the same strides, which fails for an expanded tensor."""
    if isinstance(tensor, Remote):
        raise RuntimeError("only a tensor on the host can be pinned")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


class PinningLoader(DataLoader):
    def __iter__(self):
        return map(pin_memory, super().__iter__())


class Strategy(SingleDeviceStrategy):
    def __init__(self):
        super().__init__(DEVICE)


class Remote(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        remote = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        remote.held = held
        return remote

    def __repr__(self):
        return f"Remote({list(self.shape)})"

    def __reduce_ex__(self, protocol):
        with torch.utils._python_dispatch._disable_current_modes():
            return self.held.detach().__reduce_ex__(protocol)

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a device's tensor to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Dispatch([]).__torch_dispatch__(func, types, args, kwargs)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_remote = torch.device(device).type == DEVICE.type


class Dispatch(TorchDispatchMode):
    def __init__(self, waits, apple=False):
        super().__init__()
        self.waits, self.apple = waits, apple

    def wait(self, why):
        self.waits.append((str(why), [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]))

    def require_kernel(self, func, args):
        if func.overloadpacket in PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            raise RuntimeError(f"{func} is not implemented for integers on the device")
        strict = torch.are_deterministic_algorithms_enabled()
        if strict and not torch.is_deterministic_algorithms_warn_only_enabled() and not is_deterministic(func, args):
            raise RuntimeError(f"{func} does not have a deterministic implementation on the device")
        if self.apple and func.name().removeprefix("aten::") in missing_on_apple():
            raise NotImplementedError(f"Apple's device has no {func}")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = {id(t.held): t for t in tensors if isinstance(t, Remote)}
        there = bool(remote) if kwargs.get("device") is None else kwargs["device"] == DEVICE
        if not (remote or there):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # Inference mode hands these over whole.
                return func.decompose(*args, **kwargs)
        self.require_kernel(func, args)
        strays = [t for t in tensors if not isinstance(t, Remote)]
        takes_scalars = torch.Tag.pointwise in func.tags or op in TAKE_HOST_SCALARS or "adam" in func.name()
        if op in (aten._to_copy, aten.copy_):
            source, there = (args[0], there) if op is aten._to_copy else (args[1], isinstance(args[0], Remote))
            blocking = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
            if self.apple and not blocking:
                raise TypeError("a copy to Apple's device must block")
            if isinstance(source, Remote) != there and (blocking or not there) and source.numel():
                self.wait("a copy to the device" if there else "a copy to the host")
        elif op in INDEXING and isinstance(args[0], Remote):
            indices = [index for index in args[1] if index is not None]
            if any(not isinstance(index, Remote) or index.dtype == torch.bool for index in indices):
                self.wait("an index on the host, or a mask")
            if len(args) > 2 and args[2].ndim and not isinstance(args[2], Remote):
                raise RuntimeError(f"{func} writes values from another device")
        elif (
            any(t.ndim for t in strays)
            or (strays and func._schema.is_mutable and strays[0] is args[0])
            or (strays and not takes_scalars)
        ):
            raise RuntimeError(f"{func} mixes devices")
        elif DATA_DEPENDENT & set(func.tags) and kwargs.get("output_size") is None:
            self.wait(func)
        if kwargs.get("device") is not None:
            kwargs["device"] = HOST
        args, kwargs = tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        result = func(*args, **kwargs)
        if not there:
            return result
        if self.apple and any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(result)):
            raise TypeError("Apple's device has no float64")
        if func._schema.is_mutable:
            return tree_map_only(torch.Tensor, lambda t: remote[id(t)] if id(t) in remote else Remote(t), result)
        with torch.inference_mode(func.is_view and tensors[0].is_inference()) if func.is_view else torch.no_grad():
            return tree_map_only(torch.Tensor, Remote, result)


class FromPython(TorchFunctionMode):
    """torch moves Python's numbers to a device below the dispatcher, where the meta device would drop them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if func in (torch.tensor, torch.as_tensor) and torch.device(kwargs.get("device") or HOST) == DEVICE:
            device = DEVICE if isinstance(args[0], Remote) else HOST
            return func(*args, **kwargs | {"device": device}).to(DEVICE)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Remote):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in index)
            values = [v if isinstance(v, torch.Tensor) else args[0].new_full((), v) for v in args[2:]]
            args = args[0], index, *values
        result = func(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_remote", False) != isinstance(result, Remote):
            raise RuntimeError(f"{func.__name__} was given a generator of another device")
        return result


@contextlib.contextmanager
def pretending(apple=False):
    """Yields a list that gets each wait's cause and its stack of (code, line), innermost first.

    With `apple` the device stands for MPS, which has no float64, takes no `non_blocking` copy, and lacks some
    operators.
    """
    blocking = "cpu", DEVICE.type if apple else "mps"
    waits, autocasts, autocast = [], torch.is_autocast_enabled, torch.autocast
    choose = _AcceleratorConnector._choose_strategy
    deterministic = torch.are_deterministic_algorithms_enabled()

    def choose_strategy(connector):
        return Strategy() if isinstance(connector.accelerator, Accelerator) else choose(connector)

    with (
        contextlib.ExitStack() as afterwards,
        patch.dict(AcceleratorRegistry),
        patch.object(_AcceleratorConnector, "_choose_strategy", choose_strategy),
        patch.object(CPUAccelerator, "setup_device", lambda *_: None),
        patch.object(torch.Tensor, "pin_memory", pinned),
        patch("litloom.datamodules.loader.DataLoader", PinningLoader),
        patch("litloom.lit_models.core.resampling.WITHOUT_GRID_SAMPLE", blocking[1:]),
        patch("torch.Generator", Generator),
        patch("torch.is_autocast_enabled", lambda kind="cpu": kind != "meta" and autocasts(kind)),
        patch("torch.autocast", lambda kind, *rest, **named: autocast(kind.replace("meta", "cpu"), *rest, **named)),
        patch("lightning.fabric.utilities.apply_func._BLOCKING_DEVICE_TYPES", blocking),
        patch("litloom.lit_models.core.devices.BLOCKING", blocking),
        FromPython(),
        Dispatch(waits, apple),
    ):
        AcceleratorRegistry.register(DEVICE.type, Accelerator)
        afterwards.callback(torch.use_deterministic_algorithms, deterministic)
        yield waits


ONCE_AN_UPDATE = {"finish_batch", "finish_update", "finish", "_rollout"}
"""Where a training step may wait: in the update, and where PPO hands actions to an environment on the host."""
ONCE_A_RUN = {"_apply"}
"""`nn.Module.to`, with which a frozen network follows its first batch to the device."""


def in_passes(waits):
    """The lines of ours that wait during a forward or a backward pass."""
    found = set()
    for why, frames in waits:
        names = {code.co_name for code, _ in frames}
        if "training_step" in names and not names & (ONCE_AN_UPDATE | ONCE_A_RUN):
            code, line = next(frame for frame in frames if "lit_models" in frame[0].co_filename)
            found.add(f"{code.co_filename}:{line}: {why}")
    return found
