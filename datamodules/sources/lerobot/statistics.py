"""The statistics that a LeRobot data set stores for each column, and from which its policies normalise."""

import numpy as np

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}

Statistics = dict[str, np.ndarray]


def column_statistics(values: np.ndarray) -> Statistics:
    """Return the statistics [D] of a column [N] or [N,D]."""
    rows = values.reshape(len(values), -1).astype(np.float64)
    statistics = {
        "min": rows.min(axis=0),
        "max": rows.max(axis=0),
        "mean": rows.mean(axis=0),
        "std": rows.std(axis=0),
        "count": np.array([len(rows)]),
    }
    for name, share in QUANTILES.items():
        statistics[name] = np.quantile(rows, share, axis=0)
    return statistics


class PixelHistogram:
    """Counts each colour channel's values, so that a video's statistics need none of its frames to be kept."""

    def __init__(self) -> None:
        self.counts = np.zeros((3, 256), np.int64)
        self.frames = 0

    def add(self, picture: np.ndarray) -> None:
        for channel in range(3):
            self.counts[channel] += np.bincount(picture[..., channel].ravel(), minlength=256)
        self.frames += 1

    def statistics(self) -> Statistics:
        """Return statistics [3,1,1] of the values scaled to [0,1]. `count` is the number of frames."""
        levels = np.arange(256) / 255
        pixels = self.counts[0].sum()
        cumulative = self.counts.cumsum(axis=1)
        mean = self.counts @ levels / pixels
        variance = (self.counts * np.square(levels - mean[:, None])).sum(axis=1) / pixels
        found = {
            "min": levels[(cumulative > 0).argmax(axis=1)],
            "max": levels[(cumulative == pixels).argmax(axis=1)],
            "mean": mean,
            "std": np.sqrt(variance),
        }
        for name, share in QUANTILES.items():
            found[name] = levels[(cumulative >= share * pixels).argmax(axis=1)]
        statistics = {name: values.reshape(3, 1, 1) for name, values in found.items()}
        statistics["count"] = np.array([self.frames])
        return statistics


def merged(first: Statistics, second: Statistics) -> Statistics:
    """Return the statistics of both together. Quantiles cannot be merged, so as in LeRobot the outer one is kept."""
    count = first["count"] + second["count"]
    share = second["count"] / count
    shift = second["mean"] - first["mean"]
    variance = (1 - share) * first["std"] ** 2 + share * second["std"] ** 2 + share * (1 - share) * shift**2
    both = {
        "min": np.minimum(first["min"], second["min"]),
        "max": np.maximum(first["max"], second["max"]),
        "mean": first["mean"] + share * shift,
        "std": np.sqrt(variance),
        "count": count,
    }
    for name, level in QUANTILES.items():
        if level <= 0.5:
            both[name] = np.minimum(first[name], second[name])
        else:
            both[name] = np.maximum(first[name], second[name])
    return both
