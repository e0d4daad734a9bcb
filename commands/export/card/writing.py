"""Writing a model card, with the Hub's front matter. A world model has a full card, and any other a short one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from ....callbacks.score_record import ScoreRecord
from ....lit_models import WorldModel
from ....lit_models.core.errors import UserError
from ....lit_models.core.io.atomic import atomic_write
from ....lit_models.core.io.checkpoint import KEY, read_checkpoint
from ..provenance import provenance_of
from .markdown import code, counted, fenced
from .scores import scores_section
from .usage import WHERE
from .world import world_sections

CARD_FILE = "README.md"
KINDS = {
    "video_vae": "a VAE that encodes videos and images to latents, and decodes them",
    "memory_lm": "a language model with a memory",
    "knn_lm": "a language model that retrieves from the documents that it is given (kNN-LM)",
    "detector": "a detector of risk in the turns of a conversation",
    "intervention": "a policy that chooses how to intervene in a conversation, together with its risk detector",
    "state": "a model that predicts a robot's state from its actions",
    "objects": "a model of a robot and its objects, which holds a picture of each and of their background",
    "reward": "a model that judges reward and success from a robot's cameras",
    "ppo": "an agent that was trained with PPO",
}


def write_card(folder: Path) -> None:
    """Write the export's card, unless the folder has a README.md already."""
    path = folder / CARD_FILE
    if path.exists() or path.is_symlink():
        return
    text = card_text(folder)
    with atomic_write(path) as file:
        file.write(text.encode())


def has_edited_card(folder: Path) -> bool:
    """Return whether this is an export whose README.md differs from the card that would be written for it."""
    path = folder / CARD_FILE
    if not path.is_file():
        return False
    try:
        return path.read_text(encoding="utf-8", errors="replace") != card_text(folder)
    except UserError:  # Its record of the test is damaged, so nothing shows that the card is ours.
        return True


def card_text(folder: Path) -> str:
    export = read_checkpoint(folder, checksum=False)
    record = ScoreRecord.read(folder)
    pipeline = export[KEY]["pipeline"]
    if pipeline == WorldModel.pipeline:
        metadata = _world_metadata(export)
        blocks = world_sections(folder, export, record)
    else:
        metadata = ModelCardData(library_name="litloom", tags=[pipeline.replace("_", "-")])
        blocks = _short_sections(export, record)
    return "\n\n".join([f"---\n{metadata.to_yaml()}\n---", *blocks]) + "\n"


def _world_metadata(export: Mapping[str, Any]) -> ModelCardData:
    hub_names = {dataset["hub_name"] for dataset in provenance_of(export)["datasets"] if dataset["hub_name"]}
    return ModelCardData(
        library_name="litloom", pipeline_tag="image-to-video", tags=["world-model"], datasets=sorted(hub_names) or None
    )


def _short_sections(export: Mapping[str, Any], record: ScoreRecord | None) -> list[str]:
    header = export[KEY]
    module, _, name = header["class_path"].rpartition(".")
    kind = KINDS.get(header["pipeline"], f"a model of the pipeline {code(header['pipeline'])}")
    introduction = (
        f"This is {kind}. It was exported by litloom after {counted(export.get('global_step', 0), 'update')}."
    )
    if not module.startswith("litloom."):
        introduction += f" Its class is not a part of litloom, so you also need the module {code(module)}."
    return [
        f"# {code(name)}",
        introduction,
        "## Use",
        WHERE,
        fenced("python", [f"from {module} import {name}", "", f'model = {name}.from_pretrained("MODEL")']),
        *scores_section(record),
    ]
