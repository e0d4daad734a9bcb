"""The program on a world model's card, which loads the model and steps it with inputs of the right shapes."""

from ....lit_models.world.batch import InputSpec
from ....lit_models.world.data.origin import DataMetadata

WHERE = "With litloom installed, replace `MODEL` with this folder's path, or with its name on the Hub."
ANY_SIZE = (480, 640)


def usage_program(origin: DataMetadata, inputs: InputSpec, has_vae: bool, task: str, state_width: int) -> list[str]:
    """Return the program's lines. The user's own names go in by `repr`, which keeps each on its line."""
    loading = ['"MODEL"']
    if origin.dataset_name is not None:
        loading.append(f"dataset={origin.dataset_name!r}")
    if not has_vae:
        loading.append('vae="VAE"')
    return [
        "import numpy as np",
        "from litloom.lit_models import Simulator",
        "",
        f"sim = Simulator.from_pretrained({', '.join(loading)})",
        *_reset(origin, inputs, task, state_width),
        *_step(origin, inputs),
    ]


def _reset(origin: DataMetadata, inputs: InputSpec, task: str, state_width: int) -> list[str]:
    height = origin.height or ANY_SIZE[0]
    width = origin.width or ANY_SIZE[1]
    lines = [f"picture = np.zeros(({height}, {width}, 3), np.uint8)  # Replace it with an RGB picture from the camera."]
    arguments = ["picture"]
    if len(origin.views or ()) > 1:
        lines.append(f"cameras = {origin.views!r}")
        arguments = ["{camera: picture for camera in cameras}"]
    if inputs.text_dim:
        arguments.append(f"prompt={task!r}")
    if state_width:
        lines.append(f"state = np.zeros({state_width})  # Replace it with the robot's state at that picture.")
        arguments.append("state=state")
    if inputs.features:
        lines.append("features = {}  # Replace the zeros with the values at that picture.")
        arguments.append("features=features")
    for feature in inputs.features:
        shape = feature.shape
        if feature.kind == "latent":
            shape = (*shape, *(origin.grid or ()))
        lines.append(f"features[{feature.name!r}] = np.zeros({shape})")
    lines.append(f"sim.reset({', '.join(arguments)})")
    return lines


def _step(origin: DataMetadata, inputs: InputSpec) -> list[str]:
    lines = []
    width = action_width(origin, inputs)
    if width:
        lines.append(f"actions = np.zeros((sim.rows_per_step, {width}))  # Replace them, in the data set's own units.")
    command = '"w"'
    if origin.labels and not inputs.cameras:
        command = str(origin.labels[0])
    takes_commands = inputs.action_labels or inputs.cameras
    if width and takes_commands:
        action = f'{{"action": actions, "camera": {command}}}'
    elif width:
        action = "actions"
    elif takes_commands:
        action = command
    else:
        action = ""
    lines.append(f"frames = sim.step({action})  # uint8 [n, height, width, 3]. Call it again to go on.")
    lines.append("pictures = sim.observe()  # Each camera's picture of the last frame, by its name.")
    return lines


def action_width(origin: DataMetadata, inputs: InputSpec) -> int:
    """Return the number of values in one of the data set's action rows, or 0 if its actions are not vectors."""
    return inputs.action_dim // origin.rows_per_latent
