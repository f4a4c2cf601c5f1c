"""Restore an RLModule, find out how it behaves, and run it as a network."""
