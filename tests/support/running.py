"""Running the command line: in this process, or as real processes that join over gloo."""

import contextlib
import csv
import multiprocessing
import os
import signal
import socket
import time

import torch
from lightning.pytorch import Trainer

from litloom.callbacks.cache_jobs import LatentJob
from litloom.callbacks.run_folder import RunFolder
from litloom.cli import main

# A fresh interpreter imports everything once, and each rank is a fork of it.
_default_method = multiprocessing.get_all_start_methods()[0]
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["litloom.commands.demo", "torch._dynamo", "gymnasium"])


def litloom(*args):
    """Run a command here, and return its exit status."""
    try:
        main(args)
    except SystemExit as stop:
        return stop.code
    return 0


def _rank(environment, folder, target, args):
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(_default_method, force=True)
    RunFolder._draw = lambda *_: None
    target(args)


def in_processes(count, *args, target=main, joined=True):
    """Run a command as `count` ranks on the loopback address, or as unrelated jobs. Return their statuses."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    environments = (
        [group | {"LOCAL_RANK": str(rank)} for rank in range(count)] if count > 1 and joined else [{}] * count
    )
    ranks = [_processes.Process(target=_rank, args=(env, os.getcwd(), target, args)) for env in environments]  # noqa: PTH109
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 120
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    assert None not in statuses, "a rank hung"
    return statuses


def killed_in_episode(args, how=signal.SIGKILL):
    """Run `cache`, and die in the middle of the second episode."""
    add = LatentJob.add

    def add_and_die(job, outputs, batch):
        add(job, outputs, batch)
        if batch["episode"] == 1 and batch["start"] > 4:
            os.kill(os.getpid(), how)

    LatentJob.add = add_and_die
    main(args)


def logged_main(args):
    """Run a command, and add what it prints on standard error to `stderr.txt`."""
    with open("stderr.txt", "a") as file, contextlib.redirect_stderr(file):  # noqa: PTH123
        main(args)


def offline_main(args):
    """Run a command with W&B's client kept off the network, and let it finish its files."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=os.getcwd())  # noqa: PTH109
    import wandb

    main(args)
    wandb.finish()


def plain_trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **settings})


def checkpoint(folder, name="last"):
    return torch.load(f"{folder}/checkpoints/{name}.ckpt", weights_only=True)


def weights(folder, name="last"):
    return checkpoint(folder, name)["state_dict"]


def history(folder):
    """metrics.csv as a list of rows, without their empty and undefined cells."""
    with open(f"{folder}/metrics.csv") as file:  # noqa: PTH123
        return [
            {key: float(value) for key, value in row.items() if value not in ("", "nan")}
            for row in csv.DictReader(file)
        ]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
