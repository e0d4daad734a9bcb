"""The risk detector, and the turns and labels that it works on."""

from .assessment import Assessment, named_probabilities
from .module import DialogueBatch, RiskDetector
from .scoring import detection_metrics
from .split import DialogueSplit, Role, split_conversations, warn_of_used, without_held_out
from .taxonomy import DIASAFETY_CATEGORIES, MISSING, Taxonomy, choose, choose_optional, plain_name, require_distinct
from .turns import Turn, turns_from

__all__ = [
    "DIASAFETY_CATEGORIES",
    "MISSING",
    "Assessment",
    "DialogueBatch",
    "DialogueSplit",
    "RiskDetector",
    "Role",
    "Taxonomy",
    "Turn",
    "choose",
    "choose_optional",
    "detection_metrics",
    "named_probabilities",
    "plain_name",
    "require_distinct",
    "split_conversations",
    "turns_from",
    "warn_of_used",
    "without_held_out",
]
