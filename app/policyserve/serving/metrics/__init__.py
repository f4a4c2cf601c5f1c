"""Gather the replicas' meters and export them."""
