"""A server's jobs: filed, queued and driven in order."""
