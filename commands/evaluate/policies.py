"""The policies that `evaluate` is given, each run in a process of its own, and the two controls."""

import base64
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import cloudpickle
import numpy as np

from ...lit_models import Simulator
from ...lit_models.core.errors import UserError
from ...lit_models.world.inference.worlds import idle_action
from ...lit_models.world.weights.evaluation_starts import EvaluationStart
from ..flags import expand_home
from . import policy_server

IDLE = "idle"
RANDOM = "random"
RANDOM_SECONDS = 0.5
"""The random policy holds each action for this long."""
LOADING_TIMEOUTS = 10
"""Loading a policy may take this many times as long as a call."""
LONGEST_MESSAGE = 500
MOST_NAME_PARTS = 4
"""A policy without a label is named by as few last parts of its paths as tell the policies apart."""
ATTRIBUTE = re.compile(r"(?P<source>.+?\.py|[\w.]+):(?P<name>[A-Za-z_][\w.]*)(?::(?P<argument>.*))?", re.DOTALL)
_NAMED = re.compile(r"(?P<label>[^=:/\\]+)=(?P<rest>.+)", re.DOTALL)


class PolicyFailure(Exception):
    """A policy crashed, hung, or returned something that is no action."""

    def __init__(self, reason: str, traceback: str = "") -> None:
        super().__init__(_without_home(reason))
        self.traceback = _without_home(traceback)


def _without_home(text: str) -> str:
    """The results are made to be handed on."""
    return text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


class Policy(Protocol):
    def reset(self, start: EvaluationStart, seed: int) -> None: ...

    def act(self, observe: Callable[[], dict[str, Any]]) -> np.ndarray:
        """Return one row of actions or several. Drawing takes time, so `observe` is called only if it is needed."""


class PolicySpec(NamedTuple):
    """A policy's name in the results, the interpreter that runs it, and what that process needs to load it."""

    name: str
    python: str
    request: dict[str, Any]


def policy_specs(given: Sequence[str | Callable[..., Any]], lerobot_python: str | None) -> list[PolicySpec]:
    """Check what can be checked without loading a policy, and give each a name of its own."""
    for parts in range(1, MOST_NAME_PARTS + 1):
        specs = [
            _from_text(one, lerobot_python, parts) if isinstance(one, str) else _from_callable(one) for one in given
        ]
        if len({spec.name for spec in specs}) >= len({one if isinstance(one, str) else id(one) for one in given}):
            break
    counts = Counter([IDLE, RANDOM, *(spec.name for spec in specs)])
    return [
        spec if counts[spec.name] == 1 else spec._replace(name=f"{spec.name} (policy {number})")
        for number, spec in enumerate(specs, start=1)
    ]


def _import_path() -> list[str]:
    return [str(Path.cwd()), *sys.path]


def _from_callable(policy: Callable[..., Any]) -> PolicySpec:
    name = getattr(policy, "__name__", type(policy).__name__)
    try:
        pickled = base64.b64encode(cloudpickle.dumps(policy)).decode()
    except Exception as error:
        raise UserError(f"The policy {name} cannot be sent to a process ({error}). Give it as FILE.py:NAME.") from error
    return PolicySpec(name, sys.executable, {"pickled": pickled, "import_path": _import_path()})


def _from_text(text: str, lerobot_python: str | None, parts: int) -> PolicySpec:
    label = None
    named = _NAMED.fullmatch(text)
    if named is not None and not os.path.isdir(expand_home(text)):  # noqa: PTH112 (A long text makes Path raise.)
        label = named["label"]
        text = named["rest"]
    text = expand_home(text)
    if os.path.isdir(text):  # noqa: PTH112
        for folder in (Path(text), Path(text, "pretrained_model")):
            if (folder / "config.json").is_file():
                name = label or _last_parts(str(folder).removesuffix("pretrained_model"), parts)
                return PolicySpec(name, lerobot_python or sys.executable, {"lerobot": str(folder.resolve())})
        raise UserError(f"--policy {text} has no config.json. Give a LeRobot checkpoint, such as checkpoints/last.")
    attribute = ATTRIBUTE.fullmatch(text)
    if attribute is None:
        raise UserError(
            f"--policy {text} is no folder, and names no function. Give a LeRobot checkpoint, FILE.py:NAME, "
            "MODULE:NAME, or FILE.py:NAME:ARGUMENT for a function that loads the policy."
        )
    if attribute["source"].endswith(".py") and not Path(attribute["source"]).is_file():
        raise UserError(f"--policy {text} names the file {attribute['source']}, which does not exist.")
    name = label or ":".join(_last_parts(piece, parts) for piece in attribute.groups() if piece is not None)
    return PolicySpec(name, sys.executable, {**attribute.groupdict(), "import_path": _import_path()})


def _last_parts(path: str, count: int) -> str:
    return "/".join(re.split(r"[/\\]", path.strip("/\\"))[-count:])


class PolicyProcess:
    """A user's policy. As a context manager, it starts the process, loads the policy, and ends the process."""

    def __init__(self, spec: PolicySpec, timeout: float) -> None:
        self.spec = spec
        self.timeout = timeout

    def __enter__(self) -> Self:
        # The policy and the simulator take turns, so a waiting thread of one must not spin on the other's core.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        command = [self.spec.python, "-u", policy_server.__file__]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        self._thread = ThreadPoolExecutor(1)
        try:
            self._ask({"load": self.spec.request}, LOADING_TIMEOUTS * self.timeout)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(os, "killpg"):  # This also ends any process that the policy has started.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._thread.shutdown()
        with suppress(OSError):
            self._process.__exit__(None, None, None)

    def reset(self, start: EvaluationStart, seed: int) -> None:
        self._ask({"seed": seed}, self.timeout)

    def act(self, observe: Callable[[], dict[str, Any]]) -> np.ndarray:
        return self._ask({"observation": observe()}, self.timeout)["action"]

    def _ask(self, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        try:
            line = self._thread.submit(self._exchange, policy_server.encode(request)).result(timeout)
        except TimeoutError:
            raise PolicyFailure(f"it did not answer within {timeout:g} s, which --timeout sets") from None
        if not line.endswith(b"\n"):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            raise PolicyFailure(f"its process ended, with the status {self._process.returncode}")
        reply = policy_server.decode(line)
        if "error" in reply:
            reason = f"it raised {reply['error'][:LONGEST_MESSAGE]}"
            if "lerobot" in self.spec.request and "No module named 'lerobot'" in reason:
                reason += ", so give the Python of LeRobot's environment as --lerobot-python"
            raise PolicyFailure(reason, reply["traceback"])
        return reply

    def _exchange(self, request: bytes) -> bytes:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(OSError):  # If the process has ended, the empty reply says so.
            self._process.stdin.write(request)
            self._process.stdin.flush()
        return self._process.stdout.readline()


class IdlePolicy:
    """Keeps the robot where it starts."""

    def __init__(self, sim: Simulator) -> None:
        self.sim = sim

    def reset(self, start: EvaluationStart, seed: int) -> None:
        self._action = idle_action(self.sim, start)

    def act(self, observe: Callable[[], dict[str, Any]]) -> np.ndarray:
        return self._action


class RandomPolicy:
    """Draws each action uniformly from the recorded range, and holds it for a moment."""

    def __init__(self, sim: Simulator) -> None:
        self.rows = max(1, round(RANDOM_SECONDS * sim.rows_per_second))
        ones = np.ones(sim.action_reader.width)
        self.range: tuple[np.ndarray, np.ndarray] = sim.action_reader.range or (-ones, ones)

    def reset(self, start: EvaluationStart, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def act(self, observe: Callable[[], dict[str, Any]]) -> np.ndarray:
        return np.tile(self._rng.uniform(*self.range), (self.rows, 1))
