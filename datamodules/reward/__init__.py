"""The cameras and the labels of recorded episodes, for `RewardModel`."""
