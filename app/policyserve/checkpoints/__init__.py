"""Find a source and read it into policy functions."""
