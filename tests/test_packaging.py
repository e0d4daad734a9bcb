"""One import name, however litloom is installed and wherever it is run from."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.running import checkpoint

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("packaging")


def run(*command, **settings):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *args):
    return run(sys.executable, "-m", "pip", command, "--no-deps", "--no-build-isolation", "--no-index", *args)


@pytest.fixture(scope="module")
def tracked():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).exists()]


@pytest.fixture(scope="module")
def clone(tracked, tmp_path_factory):
    """The working tree as a repository of its own, in a folder called litloom."""
    folder = tmp_path_factory.mktemp("work") / "litloom"
    for name in tracked:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy"],
    ):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, clone)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_and_config_and_nothing_else(wheel, tracked):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    folders = ("callbacks/", "commands/", "configs/", "datamodules/", "lit_models/")
    assert shipped == {
        f"litloom/{name}" for name in tracked if name.startswith(folders) or name in ("cli.py", "__main__.py")
    }


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git URL", marks=pytest.mark.slow)])
def test_it_trains_inside_a_project_with_folders_of_the_same_names(wheel, clone, tmp_path, origin):
    pip("install", "--target", tmp_path / "site", wheel if origin == "wheel" else f"git+{clone.as_uri()}")
    for name in ("callbacks/__init__.py", "datamodules/__init__.py", "cli.py"):
        Path("host", name).parent.mkdir(parents=True, exist_ok=True)
        Path("host", name).write_text("OWNER = 'host'\n")
    script = """
import callbacks, cli, datamodules, litloom.cli
assert callbacks.OWNER == cli.OWNER == datamodules.OWNER == "host"
litloom.cli.main(["fit", "--config", "world/tiny", "--trainer.max_steps", "2", "--trainer.default_root_dir", "run"])
print(litloom.cli.__file__)
"""
    # -S skips the .pth files, and with them the editable install.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    output = run(sys.executable, "-S", "-c", script, cwd="host", env=os.environ | {"PYTHONPATH": paths})
    assert output.strip().endswith(str(tmp_path / "site/litloom/cli.py"))
    assert checkpoint("host/run")["global_step"] == 2


@pytest.mark.slow
def test_the_three_ways_to_start_it_are_one_even_beside_a_clone(clone):
    starts = [
        [Path(sys.executable).with_name("litloom")],
        [sys.executable, "-m", "litloom"],
        [sys.executable, ROOT / "cli.py"],
    ]
    (output,) = {run(*start, "fit", "--config", "world/tiny", "--print_config", cwd=clone.parent) for start in starts}
    assert "litloom.lit_models.WorldModel" in output
