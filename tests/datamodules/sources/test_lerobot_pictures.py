"""Every way that a parquet column holds a camera's pictures."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from litloom.datamodules.sources import LeRobotSet
from litloom.datamodules.sources.choosing import available_views
from litloom.datamodules.sources.lerobot.columns import camera_names
from litloom.lit_models import UserError
from support.data import CAMERA, edit_info, lerobot, rewrite_parquet
from support.records import recorded

PIXELS = np.random.default_rng(0).integers(256, size=(3, 8, 10, 3), dtype=np.uint8)
PIXELS[0] = PIXELS[0] // 128  # As floats from 0 to 255, this frame alone looks like one from 0 to 1.
CHANNELS_FIRST = PIXELS.transpose(0, 3, 1, 2)


class Array3D(pa.ExtensionType):
    """Stands in for the type of that name in `datasets`, which stores nested lists."""

    def __init__(self, storage):
        super().__init__(storage, "datasets.features.features.Array3DExtensionType")

    def __arrow_ext_serialize__(self):
        return b'[[8, 10, 3], "uint8"]'

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls(storage)


def nested(array, kind=pa.list_):
    element = pa.from_numpy_dtype(array.dtype)
    for size in array.shape[:0:-1]:
        element = pa.list_(element, size) if kind == "fixed" else kind(element)
    return pa.array(array.tolist(), element)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def files(template, folder=f"images/{CAMERA}/episode_000000"):
    Path("set", folder).mkdir(parents=True)
    for number, pixels in enumerate(PIXELS):
        Path("set", folder, f"{number}.png").write_bytes(png(pixels))
    return [template.format(folder=folder, name=f"{number}.png") for number in range(3)]


def paths_alone(texts):
    return pa.array([{"path": text} for text in texts], pa.struct({"bytes": pa.binary(), "path": pa.string()}))


COLUMNS = {
    "bytes": lambda: pa.array(map(png, PIXELS)),
    "bytes without a path": lambda: pa.array([{"bytes": png(pixels), "path": None} for pixels in PIXELS]),
    "bytes as a list": lambda: pa.array([list(png(pixels)) for pixels in PIXELS], pa.list_(pa.uint8())),
    "relative path": lambda: pa.array(files("{folder}/{name}")),
    "file name": lambda: paths_alone(files("{name}")),
    "another machine's path": lambda: paths_alone(files("/home/someone/data/{folder}/{name}")),
    "Windows path": lambda: paths_alone(files("C:\\data\\{folder}\\{name}")),
    "lists": lambda: nested(PIXELS),
    "large lists": lambda: nested(PIXELS.astype(np.int64), pa.large_list),
    "fixed lists": lambda: nested(CHANNELS_FIRST, "fixed"),
    "flat list": lambda: nested(PIXELS.reshape(3, -1)),
    "Array3D": lambda: Array3D(nested(PIXELS).type).wrap_array(nested(PIXELS)),
    "tensor": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(CHANNELS_FIRST)),
    "0 to 1": lambda: nested(CHANNELS_FIRST / np.float32(255)),
    "-1 to 1": lambda: nested(PIXELS / 127.5 - 1),
    "0 to 255": lambda: nested(PIXELS.astype(np.float32)),
    "16 bits": lambda: nested(PIXELS.astype(np.uint16) * 257),
}


def with_column(column, dtype="image"):
    lerobot("set", lengths=(3,), cameras=())
    rewrite_parquet("set", "data/*/*", lambda table: table.append_column(CAMERA, column))
    edit_info("set", features={CAMERA: {"dtype": dtype, "shape": [8, 10, 3]}, "action": {"dtype": "float32"}})
    return LeRobotSet(Path("set").absolute())


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_kind_of_column_gives_the_same_pictures(kind):
    source = with_column(COLUMNS[kind](), "uint8" if "lists" in kind else "image")
    assert available_views(source) == [CAMERA]
    assert np.array_equal(list(source.frames(0, CAMERA, 0, 3)), PIXELS)
    assert np.array_equal(list(source.every(2, 0, CAMERA, 0, 3)), PIXELS[::2])
    assert recorded(source, 0).matches(source, 0, [CAMERA])


def test_a_changed_image_file_is_a_changed_episode():
    source = with_column(COLUMNS["relative path"]())
    records = recorded(source, 0)
    next(Path("set").rglob("1.png")).write_bytes(png(PIXELS[1, :4]))
    assert not records.matches(LeRobotSet(source.root), 0, [CAMERA])


@pytest.mark.parametrize("way", ["absolute", "../outside.png", "images/../../outside.png"])
def test_a_path_never_leads_outside_the_data_set(way):
    Path("outside.png").write_bytes(png(PIXELS[0]))
    source = with_column(paths_alone([str(Path("outside.png").absolute()) if way == "absolute" else way] * 3))
    with pytest.raises(UserError, match=f"frame 0 of {CAMERA} is only a path.* Copy the pictures"):
        next(source.frames(0, CAMERA, 0, 3))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (nested(PIXELS / 60 - 2), "has pixels from -2 to 2.25"),
        (nested(PIXELS * np.nan), "has pixels from nan"),
        (nested(PIXELS[..., :2]), r"has shape \[8, 10, 2\]"),
        (nested(PIXELS.reshape(3, -1)[:, 1:] / 255), "has 239 numbers"),
        (pa.array([[[1], [2, 3]]] * 3), "rows of one length"),
        (pa.array([None] * 3, pa.list_(pa.uint8())), "not an array"),
        (paths_alone([None] * 3), "holds no picture"),
    ],
)
def test_a_column_that_holds_no_pictures_is_named(column, message):
    with pytest.raises(UserError, match=f"{CAMERA}.* {message}"):
        next(with_column(column).frames(0, CAMERA, 0, 3))


def test_only_arrays_that_are_pictures_are_cameras():
    features = {
        "screen": {"dtype": "uint8", "shape": [84, 84, 1]},
        "observation.pixels": {"dtype": "float32", "shape": [3, 64, 64]},
        "observation.images.depth": {"dtype": "float32", "shape": [64, 64, 3]},
        "observation.tactile": {"dtype": "float32", "shape": [16, 16, 3]},
        "camera.extrinsic": {"dtype": "float32", "shape": [3, 4, 4]},
    }
    assert camera_names(features) == ["screen", "observation.pixels"]
    assert camera_names(features | {"top": {"dtype": "video"}}) == ["observation.pixels", "top"]
