"""A pretend accelerator: tensors that say they are on the meta device, and compute on the CPU.

A whole run therefore works on it. It refuses what CUDA refuses, and notes what would make the host wait for CUDA.
"""

import contextlib
import traceback
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, DEVICE, HOST = torch.ops.aten, torch.device("meta"), torch.device("cpu")
FLAGS = "--trainer.strategy", '{"class_path": "support.pretend.Strategy"}'
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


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
        pass


class Dispatch(TorchDispatchMode):
    def __init__(self, waits, apple=False):
        super().__init__()
        self.waits, self.apple = waits, apple

    def wait(self, why):
        self.waits.append((str(why), [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]))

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
        strays = [t for t in tensors if not isinstance(t, Remote)]
        if op in (aten._to_copy, aten.copy_):
            source, there = (args[0], there) if op is aten._to_copy else (args[1], isinstance(args[0], Remote))
            blocking = not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
            if self.apple and not blocking:
                raise TypeError("a copy to Apple's device must block")
            if isinstance(source, Remote) != there and (blocking or not there):
                self.wait("a copy to the device" if there else "a copy to the host")
        elif op in INDEXING and isinstance(args[0], Remote):
            indices = [index for index in args[1] if index is not None]
            if any(not isinstance(index, Remote) or index.dtype == torch.bool for index in indices):
                self.wait("an index on the host, or a mask")
            if len(args) > 2 and args[2].ndim and not isinstance(args[2], Remote):
                raise RuntimeError(f"{func} writes values from another device")
        elif any(t.ndim for t in strays) or (strays and func._schema.is_mutable and strays[0] is args[0]):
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
        return func(*args, **kwargs)


@contextlib.contextmanager
def pretending(apple=False):
    """Yields a list that gets each wait's cause and its stack of (code, line), innermost first.

    With `apple` the device stands for MPS, which has no float64 and takes no `non_blocking` copy.
    """
    blocking = "cpu", DEVICE.type if apple else "mps"
    waits, autocasts, autocast = [], torch.is_autocast_enabled, torch.autocast
    with (
        patch.object(CPUAccelerator, "setup_device", lambda *_: None),
        patch("torch.Generator", Generator),
        patch("torch.is_autocast_enabled", lambda kind="cpu": kind != "meta" and autocasts(kind)),
        patch("torch.autocast", lambda kind, *rest, **named: autocast(kind.replace("meta", "cpu"), *rest, **named)),
        patch("lightning.fabric.utilities.apply_func._BLOCKING_DEVICE_TYPES", blocking),
        patch("litloom.lit_models.core.devices.BLOCKING", blocking),
        FromPython(),
        Dispatch(waits, apple),
    ):
        yield waits


ONCE_AN_UPDATE = {"finish_batch", "conclude", "finish", "_rollout"}
"""Where a training step may wait: in the update, and where PPO hands actions to an environment on the host."""


def in_passes(waits):
    """The lines of ours that wait during a forward or a backward pass."""
    found = set()
    for why, frames in waits:
        names = {code.co_name for code, _ in frames}
        if "training_step" in names and not names & ONCE_AN_UPDATE:
            code, line = next(frame for frame in frames if "lit_models" in frame[0].co_filename)
            found.add(f"{code.co_filename}:{line}: {why}")
    return found
