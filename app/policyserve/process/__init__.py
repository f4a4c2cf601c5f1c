"""The process that we run in: its signals, its packages, its waits and its progress bar."""
