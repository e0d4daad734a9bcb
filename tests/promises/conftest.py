import pytest

from support.pipelines import PIPELINES
from support.running import litloom


@pytest.fixture(scope="session", params=PIPELINES, ids=lambda pipeline: pipeline.name)
def pipeline(request):
    return request.param


@pytest.fixture(scope="session")
def unbroken(pipeline, tmp_path_factory):
    """The folder of a run on one device with batches of 4, which other runs must equal."""
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        assert litloom(*pipeline.fit(folder)) == 0
    return folder


def pytest_collection_modifyitems(items):
    """A test marked `supervised` is not for the pipelines that make their own data."""
    items[:] = [
        item
        for item in items
        if not item.get_closest_marker("supervised") or item.callspec.params["pipeline"].supervised
    ]
