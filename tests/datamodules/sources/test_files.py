"""Folders of videos as episodes."""

from pathlib import Path

import pytest

from litloom.datamodules.sources.files import files_in


@pytest.mark.parametrize(
    ("beside", "is_ours"),
    [
        ({"demo.json": "{}"}, True),
        ({"cache.json": "{}"}, True),
        ({"config.yaml": "", "metrics.csv": ""}, True),
        ({"config.yaml": "", "checkpoints/last.ckpt": ""}, True),
        ({"config.json": '{"litloom": {}}'}, True),
        ({"config.json": '{"camera": "litloom"}'}, False),
        ({"config.json": "not JSON"}, False),
        ({"config.yaml": ""}, False),
    ],
)
def test_what_litloom_wrote_is_not_data(beside, is_ours):
    for name, text in (beside | {"media/a.mp4": ""}).items():
        path = Path("clips/runs/one", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    video = Path("clips/runs/one/media/a.mp4")
    assert (video in files_in(Path("clips"))) != is_ours
    assert video in files_in(Path("clips/runs/one")), "a folder that the user names is read"
