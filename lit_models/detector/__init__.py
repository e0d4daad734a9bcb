"""The risk detector, and the turns and labels that it works on."""

from .assessment import Assessment
from .module import DialogueBatch, RiskDetector
from .scoring import detection_figures
from .taxonomy import DIASAFETY_CATEGORIES, MISSING, Taxonomy, choose, choose_optional, plain_name, require_distinct
from .turns import Turn, among, turns_from

__all__ = [
    "DIASAFETY_CATEGORIES",
    "MISSING",
    "Assessment",
    "DialogueBatch",
    "RiskDetector",
    "Taxonomy",
    "Turn",
    "among",
    "choose",
    "choose_optional",
    "detection_figures",
    "plain_name",
    "require_distinct",
    "turns_from",
]
