"""Make the env that RLlib plays, and record what the sampler and callbacks do to it."""
