"""Envs in another process, which speak one JSON object a line."""
