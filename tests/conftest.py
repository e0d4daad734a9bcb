import gc
import os
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from samples import default_folder

from litloom.callbacks.run_folder import RunFolder
from support.data import lerobot
from support.hand import hand_robot
from support.player import rooms_export
from support.running import litloom
from support.table import table_export
from support.wan import save_diffusers_repository, save_original_repository

# The tests run side by side, and some start two ranks.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Scanning what the imports made would take a tenth of the tests' time.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test starts in its own folder, with a known seed, and leaves the environment as it was."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    # Drawing curves.png is half of a tiny run's time. The runs of the session's demos still do it.
    monkeypatch.setattr(RunFolder, "_draw", lambda *_: None)
    os.environ.pop("PL_GLOBAL_SEED", None)
    os.environ["LITLOOM_CACHE"] = str(tmp_path / ".cache")
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def samples(pytestconfig):
    path = (pytestconfig.rootpath / default_folder()).resolve()
    if not path.is_dir():
        pytest.skip("the public samples are absent; run `make samples`, or set LITLOOM_SAMPLES")
    return path


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The folder of a finished `litloom demo --preset tiny`. Tests only read it."""
    out = tmp_path_factory.mktemp("demo")
    assert litloom("demo", "--preset", "tiny", "--out", out) == 0
    return out


@pytest.fixture(scope="session")
def robot_demo(tmp_path_factory):
    """The same on a robot, whose data set is the folder `set` beside it."""
    root = hand_robot(tmp_path_factory.mktemp("robot") / "set")
    assert litloom("demo", "--preset", "tiny", "--dataset-root", root, "--out", root.parent / "out") == 0
    return root.parent / "out"


@pytest.fixture(scope="session")
def vae(demo):
    return demo / "vae/checkpoints/last.ckpt"


@pytest.fixture
def refused(capsys):
    """Run a command that must exit with 2 and one message, and return the message."""

    def run(*args):
        capsys.readouterr()
        status = litloom(*args)
        error = capsys.readouterr().err
        assert status == 2, error
        assert error.count("litloom: error:") == 1
        assert "Traceback" not in error
        return error.partition("litloom: error:")[2]

    return run


@pytest.fixture(scope="session")
def narrow_wan(tmp_path_factory):
    """A folder with narrow Wan in both layouts, a `robot`, its `vectors` cache, and the room's `labels` cache."""
    root = tmp_path_factory.mktemp("wan")
    wan, _ = save_diffusers_repository(root / "diffusers"), save_original_repository(root / "original")
    robot = "--dataset-root", lerobot(root / "robot", lengths=(25, 21, 13, 17)), "--out", root / "vectors"
    latents = "cache", "--what", "latents", "--vae", wan, "--mode", "clip", "--height", 32, "--width", 32
    assert litloom(*latents, *robot) == litloom("cache", "--what", "text", "--text-encoder", wan, *robot) == 0
    assert litloom(*latents, "--episodes", "0-2", "--out", root / "labels") == 0
    return root


@pytest.fixture(scope="session")
def rooms_model(tmp_path_factory):
    """An export of `world/rooms`, narrow and all but untrained."""
    return rooms_export(tmp_path_factory.mktemp("rooms"))


@pytest.fixture(scope="session")
def table_models(tmp_path_factory):
    """The folder of `table_export`. Its tests are in one group, so that only one worker trains it."""
    return table_export(tmp_path_factory.mktemp("table"))


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None and "LITLOOM_REQUIRE_BROWSER" not in os.environ:
        pytest.skip("needs chromium on the PATH")
    quiet = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=quiet) as browser:
        yield browser
