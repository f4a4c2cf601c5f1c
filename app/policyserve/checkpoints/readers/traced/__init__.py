"""Build a policy from what the helper handed over, for a checkpoint that cannot be read here."""
