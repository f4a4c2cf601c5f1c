"""The networks that the helper traced, of a checkpoint that cannot be read here."""
