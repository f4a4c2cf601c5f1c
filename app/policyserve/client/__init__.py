"""Call a server from Python. Needs neither Ray nor torch."""
