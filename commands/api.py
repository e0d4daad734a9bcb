"""Every command as a function, as in `from litloom.commands.api import export`."""

from .cache import cache
from .demo.command import demo
from .evaluate.command import evaluate
from .export.command import export
from .generate import Continuation, generate
from .play.command import play
from .record.command import record
from .rollout.command import rollout
from .train.command import RunResult, fit, predict, test, validate
from .verify import verify

__all__ = [
    "Continuation",
    "RunResult",
    "cache",
    "demo",
    "evaluate",
    "export",
    "fit",
    "generate",
    "play",
    "predict",
    "record",
    "rollout",
    "test",
    "validate",
    "verify",
]
