"""A judge's held-out scores in words, and whether they are good enough to score policies by."""

from collections.abc import Mapping

LEAST_SUCCESS_ACCURACY = 0.8
LEAST_REWARD_R2 = 0.7
FEWEST_OF_A_KIND = 3
WHAT_TO_LABEL = (
    "Record episodes that fail as well as ones that succeed, and label them with next.success, next.reward or each "
    "episode's success. Or give `litloom evaluate` a function of your own with --success."
)
CANNOT_TEACH = f"The data cannot teach what success is. {WHAT_TO_LABEL}"


def judges_success(scores: Mapping[str, float]) -> bool:
    """A judge of pictures also sees the robot, so it must show that it tells failed episodes from successful ones."""
    if _has_too_few(scores):
        return False
    of_frames = scores.get("success_balanced_accuracy", 0)
    return min(of_frames, scores.get("episode_balanced_accuracy", 1)) >= LEAST_SUCCESS_ACCURACY


def _has_too_few(scores: Mapping[str, float]) -> bool:
    return any(
        scores.get(key, FEWEST_OF_A_KIND) < FEWEST_OF_A_KIND for key in ("successful_episodes", "failed_episodes")
    )


def judges_reward(scores: Mapping[str, float]) -> bool:
    return scores.get("reward_r2", 0) >= LEAST_REWARD_R2


def failed_labels(scores: Mapping[str, float]) -> list[str]:
    """Return the labels that a judge with these scores must not be used for."""
    passed = {"reward": judges_reward(scores), "success": judges_success(scores)}
    return [name for name, has_passed in passed.items() if not has_passed]


def describe_judge(scores: Mapping[str, float]) -> str:
    parts = []
    if "success_balanced_accuracy" in scores:
        of_episodes = scores.get("episode_balanced_accuracy", scores["episode_success_accuracy"])
        parts.append(
            f"tells success from failure in {scores['success_balanced_accuracy']:z.0%} of the held-out frames (both "
            f"weighted alike) and {of_episodes:z.0%} of the episodes"
        )
    elif "success_share" in scores:
        parts.append("is untested on success, since the held-out episodes lack either successes or failures")
    if "reward_r2" in scores:
        parts.append(f"explains {max(0, scores['reward_r2']):z.0%} of the held-out reward's variance")
    if not parts:
        return CANNOT_TEACH
    text = f"The judge {', and '.join(parts)}."
    if _has_too_few(scores):
        text += (
            f" It was tested on {scores['successful_episodes']:.0f} successful and {scores['failed_episodes']:.0f} "
            f"failed episode(s), and is trusted on success only with {FEWEST_OF_A_KIND} of each."
        )
    if not judges_success(scores) and not judges_reward(scores):
        text += f" That is too little to score policies by. {WHAT_TO_LABEL}"
    return text
