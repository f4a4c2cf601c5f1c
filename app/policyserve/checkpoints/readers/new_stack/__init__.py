"""Checkpoints of the new API stack, as `save_to_path` writes them."""
