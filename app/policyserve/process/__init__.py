"""The process that we run in: its signals, and the packages that it has."""
