"""What stands between a socket and the applications: the fast lane, and buffering for the rest."""
