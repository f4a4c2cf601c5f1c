"""Describe a restored policy in plain data: its network as a graph, and the steps around it."""
