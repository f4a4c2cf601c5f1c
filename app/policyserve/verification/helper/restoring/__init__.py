"""Restore a checkpoint into the sampler of its API stack, as its own RLlib would."""
