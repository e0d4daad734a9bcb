"""The presets and overlays, as YAML files beside this one."""

from pathlib import Path


def presets() -> dict[str, Path]:
    """Each shipped config by the name that `--config` takes, such as `world/tiny` or `ddp`."""
    root = Path(__file__).parent
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.yaml"))}
