"""Run connectors for which we have no transform as their own code."""
