"""What stands between a socket and the applications: the fast lane, and the door to the rest."""
