"""The policy's frozen copy of its detector."""

import copy
from collections.abc import Mapping
from typing import Any

from ..core.errors import UserError, warn
from ..core.io.checkpoint import KEY
from ..detector import RiskDetector


def frozen_copy(detector: RiskDetector, name: str) -> RiskDetector:
    frozen = copy.deepcopy(detector).requires_grad_(False).eval()
    frozen.suggest_categories(None)
    if not detector.calibrated:
        warn(f"{name or 'The detector'} is not calibrated, so its probabilities may mislead.")
    return frozen


def require_same_detector(trained_with: RiskDetector, given: RiskDetector, name: str) -> None:
    if trained_with.fingerprint() != given.fingerprint():
        raise UserError(
            f"The detector {name or 'given'} is not the one that the policy was trained with. Use --data.detector null."
        )


def stored_detector(checkpoint: Mapping[str, Any]) -> RiskDetector:
    """Rebuild the detector that a policy's checkpoint holds."""
    weights = {}
    for key, tensor in checkpoint["state_dict"].items():
        if key.startswith("detector."):
            weights[key.removeprefix("detector.")] = tensor
    return RiskDetector.from_description(checkpoint[KEY]["detector"], weights)
