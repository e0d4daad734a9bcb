"""Running the command line: in this process, or as real processes that join over gloo."""

import contextlib
import csv
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from torch.distributed.tensor import DTensor

from litloom.callbacks.cache_jobs import LatentJob
from litloom.callbacks.run_folder import RunFolder
from litloom.cli import main
from litloom.lit_models.core.io.checkpoint import read_checkpoint

# A fresh interpreter imports everything once, and each rank is a fork of it.
_folders = (str(Path(__file__).parents[2] / name) for name in ("tests", "examples"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*_folders, os.environ.get("PYTHONPATH")]))
_default_method = multiprocessing.get_all_start_methods()[0]
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["support.preload"])
LITLOOM = sys.executable, "-m", "litloom"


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
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The fork server may have been started ignoring it.
    multiprocessing.set_start_method(_default_method, force=True)
    RunFolder._draw = lambda *_: None
    if not torch.cuda.is_available():
        DTensor.full_tensor = None  # Under gloo it crashes, but too rarely for a test to notice. See `gather`.
    target(args)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def start(count, *args, target=main, joined=True, nodes=1):
    """Start a command as `count` ranks on the loopback address, or as unrelated jobs."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    own = {key: value for key, value in os.environ.items() if key == "LITLOOM_CACHE"}
    places = (divmod(rank, count // nodes) for rank in range(count))
    joining = [group | {"NODE_RANK": str(node), "LOCAL_RANK": str(rank)} for node, rank in places]
    environments = [own | (place if count > 1 and joined else {}) for place in joining]
    ranks = [_processes.Process(target=_rank, args=(env, os.getcwd(), target, args)) for env in environments]  # noqa: PTH109
    for process in ranks:
        process.start()
    return ranks


def finish(ranks):
    """Wait for them, and return their statuses."""
    deadline = time.monotonic() + 180
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in ranks]
    for process in ranks:
        process.kill()
    assert None not in statuses, "a rank hung"
    return statuses


def in_processes(count, *args, **how):
    return finish(start(count, *args, **how))


def wait_until(condition, alive=lambda: True):
    """Poll closely enough to catch a save in the act. Returns False if the job ended first."""
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, "the job hung"
        if not alive():
            return False
        time.sleep(0.0005)
    return True


@contextlib.contextmanager
def program(*command, environment=None):
    """A new interpreter's process, as a shell would start it. Its output is added to `output.txt`."""
    kept = "PATH", "HOME", "OMP_NUM_THREADS", "LITLOOM_CACHE", "PYTHONPATH"
    clean = {key: os.environ[key] for key in kept if key in os.environ}
    with Path("output.txt").open("a") as log:
        settings = {"env": clean | (environment or {}), "stdout": log, "stderr": log, "start_new_session": True}
        # A background job ignores SIGINT, and its children would too.
        settings["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(list(map(str, command)), **settings)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def children(pid):
    """Linux only."""
    with contextlib.suppress(OSError):
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []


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


def printing_main(args):
    """Run a command, and add what it prints on standard output to `stdout.txt`."""
    with Path("stdout.txt").open("a") as file, contextlib.redirect_stdout(file):
        main(args)


def offline_main(args):
    """Run a command with W&B's client kept off the network, and let it finish its files."""
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=os.getcwd())  # noqa: PTH109
    import wandb

    try:
        main(args)
    finally:
        wandb.finish()


def plain_trainer(**settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{"accelerator": "cpu", "enable_model_summary": False, **quiet, **settings})


def checkpoint(folder, name="last"):
    path = Path(folder, "checkpoints", f"{name}.ckpt")
    return read_checkpoint(path) if path.is_dir() else torch.load(path, weights_only=True)


def weights(folder, name="last"):
    return {key: tensor.clone() for key, tensor in checkpoint(folder, name)["state_dict"].items()}


def history(folder):
    """metrics.csv as a list of rows, without their empty and undefined cells."""
    with open(f"{folder}/metrics.csv") as file:  # noqa: PTH123
        return [
            {key: float(value) for key, value in row.items() if value not in ("", "nan")}
            for row in csv.DictReader(file)
        ]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
