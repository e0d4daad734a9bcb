import signal

import pytest

from litloom.callbacks.run_folder import RunFolder
from support.pipelines import PIPELINES
from support.running import litloom


def as_case(pipeline):
    return pytest.param(pipeline, id=pipeline.name, marks=[pytest.mark.slow] if pipeline.is_slow else [])


@pytest.fixture(scope="session", params=[as_case(pipeline) for pipeline in PIPELINES])
def pipeline(request):
    return request.param


@pytest.fixture(scope="session")
def unbroken(pipeline, tmp_path_factory):
    """The folder of a run on one device with batches of 4, which other runs must equal."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(RunFolder, "_draw", lambda *_: None)
        assert litloom(*pipeline.fit(folder)) == 0
    return folder


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell's background job ignores SIGINT, and so would every process that its tests start."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def applies(item):
    if item.get_closest_marker("supervised") and not item.callspec.params["pipeline"].supervised:
        return False
    if item.get_closest_marker("compiles") and not item.callspec.params["pipeline"].compiles:
        return False
    if item.get_closest_marker("shipped"):
        params = item.callspec.params
        return (params["stored"] / f"{params['pipeline'].name}.ckpt").exists()
    return True


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)
