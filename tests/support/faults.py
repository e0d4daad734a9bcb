"""Callbacks that do to a run what a cluster does, and ones that watch it."""

import copy
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from litloom.lit_models.core.distributed.tensors import gather


def using(callback, **arguments):
    """The flag that adds one of these callbacks."""
    return "--trainer.callbacks+", json.dumps({"class_path": f"support.faults.{callback}", "init_args": arguments})


class Terminate(Callback):
    """SIGTERM to one rank and its loader's workers, as that rank starts its `batch`-th batch (from 1)."""

    def __init__(self, batch: int, rank: int = 0):
        self.left, self.rank = batch, rank

    def on_train_batch_start(self, trainer, *_):
        self.left -= 1
        if self.left == 0 and trainer.global_rank == self.rank:
            workers = [str(worker.pid) for worker in multiprocessing.active_children() if worker.daemon]
            if workers:  # As from a scheduler: a worker obeys its own parent.
                subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *workers], check=True)
            os.kill(os.getpid(), signal.SIGTERM)


class Interrupt(Callback):
    """Ctrl-C to one rank, `times` times, as that rank starts its `batch`-th batch (from 1), or as training ends."""

    def __init__(self, batch: int | None = None, times: int = 1, rank: int = 0):
        self.batch = batch
        self.times = times
        self.rank = rank
        self.batches = 0

    def on_train_batch_start(self, trainer, *_):
        self.batches += 1
        if self.batches == self.batch:
            self.press(trainer)

    def on_train_end(self, trainer, *_):
        if self.batch is None:
            self.press(trainer)

    def press(self, trainer):
        for _ in range(self.times if trainer.global_rank == self.rank else 0):
            signal.raise_signal(signal.SIGINT)


class Die(Callback):
    """SIGKILL to one rank, or to one of its loader's workers, as update `step` begins."""

    def __init__(self, step: int, rank: int = 0, worker: bool = False):
        self.step, self.rank, self.worker = step, rank, worker

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank):
            os.kill(multiprocessing.active_children()[0].pid if self.worker else os.getpid(), signal.SIGKILL)
            time.sleep(1)


class DieInSave(Callback):
    """SIGKILL once the checkpoint of update `step` is written, and before it is renamed into place."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            sys.addaudithook(self.kill_before_renaming)

    def kill_before_renaming(self, event, args):
        if event == "os.rename" and str(args[1]).endswith(".ckpt"):
            os.kill(os.getpid(), signal.SIGKILL)


class Poison(Callback):
    """NaN in one rank's input, or only in its gradient, during updates `first` to `last` (from 1)."""

    def __init__(self, key: str, first: int, last: int, rank: int = 0, gradient: bool = False):
        self.key, self.updates, self.rank, self.gradient = key, range(first - 1, last), rank, gradient

    def due(self, trainer):
        return trainer.global_step in self.updates and trainer.global_rank == self.rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.due(trainer) and not self.gradient:
            if not self.key:  # It makes its own data, so the fault is put into what the actor makes of that.
                self.hook = module.network.actor.register_forward_hook(lambda _, __, output: output * float("nan"))
            elif batch[self.key].is_floating_point():
                batch[self.key][0] = float("nan")
            else:  # Tokens cannot be NaN, but their embeddings can.
                layer = next(layer for layer in module.modules() if isinstance(layer, torch.nn.Embedding))
                self.hook = layer.register_forward_hook(lambda _, __, output: output * float("nan"))

    def on_train_batch_end(self, *_):
        if hook := vars(self).pop("hook", None):
            hook.remove()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.due(trainer) and self.gradient:
            optimizer.param_groups[0]["params"][-1].grad.mul_(float("nan"))


class FillDisk(Callback):
    """From update `step` on, no file can grow past 20 kB. With `kill`, the write that tries is the process's end."""

    def __init__(self, step: int, kill: bool, rank: int = 0):
        self.step, self.kill, self.rank = step, kill, rank

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, self.rank):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if self.kill else signal.SIG_IGN)


class Watch(Callback):
    """Saves, as `watch-<rank>.pt`, the rank's weights after each update and the share of them that it stores."""

    def __init__(self):
        self.weights = {}

    def on_train_batch_end(self, trainer, module, *_):
        # The detector's calibration follows validation, and not the updates.
        state = ((key, tensor) for key, tensor in module.state_dict().items() if key != "temperatures")
        self.weights[trainer.global_step] = {key: gather(tensor).clone() for key, tensor in state}

    def on_train_end(self, trainer, module):
        moments = [m for o in trainer.optimizers for state in o.state.values() for m in state.values() if m.ndim]
        tensors = [*module.parameters(), *moments]
        stored = sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)
        share = stored / sum(t.numel() for t in tensors)
        torch.save(
            {"weights": self.weights, "share": share}, f"{trainer.default_root_dir}/watch-{trainer.global_rank}.pt"
        )


class Scores(Callback):
    def on_validation_end(self, trainer, module):
        scores = {key: float(value) for key, value in trainer.callback_metrics.items()}
        Path(trainer.default_root_dir, "validate.json").write_text(json.dumps(scores))


def watched(folder, rank=0):
    return torch.load(f"{folder}/watch-{rank}.pt", weights_only=True)


class RequireEmptyNetwork(Callback):
    """Fails unless the world model's pretrained layers hold no memory until they have been sharded."""

    def setup(self, trainer, module, stage):
        load = module.load_state_dict
        assert module.network.scale_shift_table.is_meta

        def load_shards(*args, **kwargs):
            assert isinstance(module.network.proj_out.weight, DTensor)
            assert module.network.proj_out.weight.is_meta
            return load(*args, **kwargs)

        module.load_state_dict = load_shards


class Spy(Callback):
    """Keeps the trainer and what it did, for a test in the same process."""

    def setup(self, trainer, module, stage):
        Spy.last = self
        self.trainer, self.module, self.batches, self.validations, self.modes = trainer, module, [], [], set()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(copy.deepcopy(batch))
        self.modes |= {"anomaly"} if torch.is_anomaly_enabled() else set()

    def on_validation_batch_start(self, trainer, *_, **__):
        self.validations.append(trainer.global_step)
        self.modes |= {"inference"} if torch.is_inference_mode_enabled() else set()

    def on_test_batch_start(self, trainer, module, batch, *_, **__):
        self.batches.append(batch)

    on_predict_batch_start = on_test_batch_start


class Pause(Callback):
    """Makes the file `paused` as update `step` begins, and waits until it is gone."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step + 1, trainer.global_rank) == (self.step, 0):
            Path("paused").touch()
            while Path("paused").exists():
                time.sleep(0.01)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for kind, operator in (("gather", "c10d::_allgather_base_"), ("reduce", "c10d::_reduce_scatter_base_")):
            if func.name() == operator:
                self.counts[f"{kind} {args[0].dtype}"] += 1
        return func(*args, **kwargs or {})


class CountCollectives(Callback):
    """Writes FSDP2's gathers and reductions in the last update and the last validation batch, by type."""

    def on_train_batch_start(self, trainer, module, *_):
        self.train = self.train if module.pending_batches else Collectives()
        self.train.__enter__()

    def on_train_batch_end(self, *_):
        self.train.__exit__(None, None, None)

    def on_validation_batch_start(self, *_):
        self.validate = Collectives().__enter__()

    def on_validation_batch_end(self, trainer, *_):
        self.validate.__exit__(None, None, None)
        if trainer.is_global_zero:
            counts = {"train": self.train.counts, "validate": self.validate.counts}
            Path(trainer.default_root_dir, "collectives.json").write_text(json.dumps(counts))
