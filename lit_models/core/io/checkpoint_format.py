"""The keys that litloom adds to a Lightning checkpoint, their version, and the values that they may hold."""

import json
from typing import Any

FORMAT_VERSION = 1
KEY = "litloom"
"""The checkpoint key under which the format version, the pipeline and the module's own state are stored."""
FOLDER_KEY = "export_folder"
"""The key under which `read_checkpoint` records an export's folder, so that its other files can be found."""
CHECKSUMS_KEY = "checksums"


def to_plain_data(value: Any) -> Any:
    """Convert to JSON types, which a weights-only load accepts. Paths become strings, and arrays become lists."""
    return json.loads(json.dumps(value, default=_as_list_or_string))


def _as_list_or_string(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)
