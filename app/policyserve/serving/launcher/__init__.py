"""Start a config on this machine, and follow its file."""
