"""The models that run beside a world model: checking that they are of its robot and cameras, and loading them."""

from pathlib import Path
from typing import Any

from ...core.errors import UserError
from ...objects import ObjectModel
from ...reward import RewardModel
from ...state import StateColumns, StateModel
from ..data.origin import DataMetadata
from ..weights import bundle


def bundled_models(export: Path | None) -> dict[str, Any]:
    """Load those that an export holds, under the names of `Simulator`'s arguments."""
    parts = {
        "state_model": (StateModel.from_pretrained, bundle.bundled_state_model(export)),
        "object_model": (ObjectModel.from_pretrained, bundle.bundled_object_model(export)),
        "reward_model": (RewardModel.from_pretrained, bundle.bundled_reward_model(export)),
    }
    return {name: load(folder) for name, (load, folder) in parts.items() if folder is not None}


def require_same_robot(model: StateModel, origin: DataMetadata, action_width: int) -> None:
    """Refuse a state model that takes other actions than the world model, or at another rate."""
    difference = model.columns.difference(StateColumns(action_keys=origin.action_keys, fps=origin.fps))
    _, own_width = model.widths
    if difference is None and own_width != action_width:
        difference = f"the numbers in an action: {own_width} and {action_width}"
    if difference is not None:
        raise UserError(
            f"The state model and the world model differ in {difference}. Train the state model on the same data set "
            "and action columns."
        )


def require_same_scene(model: ObjectModel, state_model: StateModel | None, origin: DataMetadata) -> None:
    """Refuse an object model of another camera or robot. The state model has been checked against the world model."""
    if state_model is None:
        raise UserError("An object model needs the robot's state model beside it. Give both.")
    scene, networks = model.parts
    difference = model.data.columns.difference(state_model.columns)
    widths = scene.state_dim, len(networks.dynamics.action_low)
    if difference is None and widths != state_model.widths:
        difference = f"the numbers in a state and in an action: {widths} and {state_model.widths}"
    views = origin.camera_names
    if difference is None and (len(views) > 1 or model.data.view not in (None, *views)):
        difference = f"their cameras: {model.data.view} and {', '.join(views)}"
    if difference is not None:
        raise UserError(f"The object model and the other models differ in {difference}. Train all on the same data.")


def require_same_cameras(model: RewardModel, origin: DataMetadata) -> None:
    """Refuse a reward model that needs a camera which the world model lacks."""
    if origin.datasets:
        raise UserError("A reward model is of one robot, and the world model has several data sets. Leave it out.")
    views = list(origin.camera_names)
    own_views = model.views or views
    if model.layout[:1] != [len(own_views)] or not set(own_views) <= set(views):
        own = ", ".join(model.views or ["another number of them"])
        raise UserError(
            f"The reward model and the world model differ in their cameras. It sees {own}. Train it with "
            f"--data.views {','.join(views)}"
        )
