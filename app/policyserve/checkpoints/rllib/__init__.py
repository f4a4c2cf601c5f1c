"""All that knows RLlib. It is the only importer of ray.rllib and torch."""
