"""The risk detector, and the turns and labels that it works on."""

from .assessment import Assessment
from .module import DialogueBatch, RiskDetector
from .scoring import detection_metrics
from .taxonomy import DIASAFETY_CATEGORIES, MISSING, Taxonomy, choose, choose_optional, plain_name, require_distinct
from .turns import Turn, is_among, turns_from

__all__ = [
    "DIASAFETY_CATEGORIES",
    "MISSING",
    "Assessment",
    "DialogueBatch",
    "RiskDetector",
    "Taxonomy",
    "Turn",
    "choose",
    "choose_optional",
    "detection_metrics",
    "is_among",
    "plain_name",
    "require_distinct",
    "turns_from",
]
