"""Checkpoints that RLlib can no longer restore as they are, rebuilt from their weights."""
