"""What a world model's card says of its training, and its export would otherwise lose with the checkpoint's paths."""

import re
from collections.abc import Mapping
from typing import Any, TypedDict

from ...lit_models.core.io.checkpoint import KEY
from ...lit_models.world.data.origin import DataMetadata

PROVENANCE_KEY = "provenance"
_HUB_SNAPSHOT = re.compile(r"[/\\]datasets--(?P<owner>\w[\w.-]*?)--(?P<name>[\w.-]+)[/\\]snapshots[/\\]")
"""Where huggingface_hub's cache keeps a data set. No name on the Hub contains `--`."""


class DatasetProvenance(TypedDict):
    """One data set. The episodes are counted as in training, whatever the cache has lost since.

    Attributes:
        dataset: Its name in a model of several data sets.
        hub_name: Its name on the Hub. A folder's name is never recorded, since it may be a person's or a project's.
        trained_on: The number of episodes that trained in full.
        held_out: The number of episodes that validated or were kept for testing.
    """

    dataset: str | None
    hub_name: str | None
    trained_on: int
    held_out: int


class Provenance(TypedDict):
    is_fine_tuned: bool
    datasets: list[DatasetProvenance]


def provenance_of(checkpoint: Mapping[str, Any]) -> Provenance:
    """Return what an export has recorded, or else work it out from the checkpoint."""
    header = checkpoint[KEY]
    if PROVENANCE_KEY in header:
        return header[PROVENANCE_KEY]
    origin = DataMetadata.from_dict(header["origin"])
    datasets = []
    for name in dataset_names(origin):
        own = origin.of_dataset(name)
        datasets.append(
            DatasetProvenance(
                dataset=name,
                hub_name=_hub_name(own.dataset_root),
                trained_on=len(own.trained_on or ()),
                held_out=len(own.held_out or ()),
            )
        )
    is_fine_tuned = bool(checkpoint["hyper_parameters"].get("init_from"))
    return Provenance(is_fine_tuned=is_fine_tuned, datasets=datasets)


def dataset_names(origin: DataMetadata) -> list[str | None]:
    """Return the names of a model's data sets. A single one has the name None."""
    if origin.datasets:
        return list(origin.datasets)
    return [None]


def _hub_name(dataset_root: str | None) -> str | None:
    match = _HUB_SNAPSHOT.search(dataset_root or "")
    if match is None:
        return None
    return f"{match['owner']}/{match['name']}"
