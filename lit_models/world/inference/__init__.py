"""Running a trained model: the simulator, and the sampler and decoder under it."""
