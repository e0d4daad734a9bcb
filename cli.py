"""The `litloom` command: Lightning's four subcommands, and ours."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from litloom.commands.flags import Parser, fail
from litloom.commands.parsers import build_parser
from litloom.commands.process import handling_sigterm, importing, print_any_text
from litloom.configs import presets


class Command(NamedTuple):
    """`module` is within `commands/`, and defines a function of the command's name. It is imported only to run it."""

    module: str
    summary: str


COMMANDS = {
    "fit": Command("train.command", "train a model"),
    "validate": Command("train.command", "score a checkpoint on the held-out data"),
    "test": Command("train.command", "the same, written to test_metrics.json"),
    "predict": Command("train.command", "write what a checkpoint makes of the data"),
    "cache": Command("cache", "encode a data set's frames, controls and text for the world model"),
    "verify": Command("verify", "check a cache or a data set, and list every fault"),
    "rollout": Command("rollout.command", "generate a video from a first frame and controls"),
    "play": Command("play.command", "steer a world model live, in a browser"),
    "evaluate": Command("evaluate.command", "run policies in a simulator, and rank them"),
    "record": Command("record.command", "play a gymnasium environment, and write it as a data set"),
    "generate": Command("generate", "continue a prompt, after reading documents into the model's memory"),
    "export": Command("export.command", "write a checkpoint as safetensors weights and a JSON config"),
    "demo": Command("demo.command", "make a simulator of your robot, or of a built-in room, in minutes"),
}
TRAINING_COMMANDS = ("fit", "validate", "test", "predict")
"""LightningCLI parses these, since their flags depend on the classes that a config chooses."""


def usage() -> str:
    lines = ["usage: litloom COMMAND [--help] ...", "", "commands:"]
    for name, command in COMMANDS.items():
        lines.append(f"  {name:<10}{command.summary}")

    by_pipeline = defaultdict(list)
    for preset in presets():
        pipeline, _, _ = preset.rpartition("/")
        by_pipeline[pipeline].append(preset)
    overlays = by_pipeline.pop("")
    lines += ["", "presets and overlays for --config:"]
    for names in (*by_pipeline.values(), overlays):
        lines.append(f"  {', '.join(names)}")
    return "\n".join(lines)


def parser_of(name: str) -> Parser:
    """Return the parser of a command other than the four training commands."""
    return build_parser(name, COMMANDS[name].module)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, by default the process's own. A failure raises `SystemExit`: 2 for a user's mistake."""
    owns_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
        print_any_text()
    if not argv:
        fail(f"no command was given.\n\n{usage()}")
    name, *words = map(str, argv)
    if name in ("-h", "--help"):
        print(usage())
        return
    if name not in COMMANDS:
        fail(f"{name} is not a command.\n\n{usage()}")

    is_training = name in TRAINING_COMMANDS
    arguments = {}
    if not is_training:
        arguments = vars(parser_of(name).parse_args(words))

    has_ranks = is_training or name == "cache"
    with handling_sigterm(has_ranks, restore=not owns_process) as handler:
        with importing(handler, alone=owns_process):
            from litloom.commands.reporting import reporting_errors

            module = importlib.import_module(f"litloom.commands.{COMMANDS[name].module}")
        with reporting_errors():
            if is_training:
                module.run_command_line(name, words)
            else:
                # `@command` does for a caller in Python what the parser and the contexts above have done here.
                function = getattr(module, name).__wrapped__
                function(**arguments)


if __name__ == "__main__":
    main()
