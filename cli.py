"""The `litloom` command: Lightning's four subcommands, and ours."""

import importlib
import sys
from collections.abc import Sequence
from itertools import groupby

from litloom.commands.flags import PARSERS, fail
from litloom.commands.process import handling_sigterm, importing, print_any_text
from litloom.configs import presets

COMMANDS = {
    "fit": ("train.command", "train a model"),
    "validate": ("train.command", "score a checkpoint on the held-out data"),
    "test": ("train.command", "the same, written to test_metrics.json"),
    "predict": ("train.command", "write what a checkpoint makes of the data"),
    "cache": ("cache", "encode a data set's frames, controls and text for the world model"),
    "verify": ("verify", "check a cache or a data set, and list every fault"),
    "rollout": ("rollout.command", "generate a video from a first frame and controls"),
    "play": ("play.command", "steer a world model live, in a browser"),
    "record": ("record.command", "play a gymnasium environment, and write it as a data set"),
    "generate": ("generate", "continue a prompt, after reading documents into the model's memory"),
    "export": ("export.command", "write a checkpoint as safetensors weights and a JSON config"),
    "demo": ("demo.command", "make a simulator of your robot, or of a built-in room, in minutes"),
}
"""Each command's module in `commands/`, which is imported only when it runs, and its summary."""


def usage() -> str:
    commands = "".join(f"\n  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items())
    groups = groupby(sorted(presets(), key=lambda name: "/" not in name), lambda name: name.rpartition("/")[0])
    names = "".join(f"\n  {', '.join(group)}" for _, group in groups)
    return f"usage: litloom COMMAND [--help] ...\n\ncommands:{commands}\n\npresets and overlays for --config:{names}"


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, by default the process's own. A failure raises `SystemExit`: 2 for a user's mistake."""
    args = [str(arg) for arg in (sys.argv[1:] if argv is None else argv)]
    if argv is None:
        print_any_text()
    if args[:1] in (["-h"], ["--help"]):
        print(usage())
        return
    if not args or args[0] not in COMMANDS:
        fault = f"{args[0]} is not a command" if args else "no command was given"
        fail(f"{fault}.\n\n{usage()}")
    name, (module, _) = args[0], COMMANDS[args[0]]
    arguments = (PARSERS[name]().parse_args(args[1:]),) if name in PARSERS else (name, args[1:])
    with handling_sigterm(has_ranks=module in ("train.command", "cache"), restore=argv is not None) as handler:
        with importing(handler, alone=argv is None):
            from litloom.commands.reporting import reporting_errors

            command = importlib.import_module(f"litloom.commands.{module}")
        with reporting_errors():
            command.run(*arguments)


if __name__ == "__main__":
    main()
