"""Step the user's envs, with a seed and a step for every fault."""
