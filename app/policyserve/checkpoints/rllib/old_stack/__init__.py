"""An old-stack Policy, rebuilt with the installed RLlib."""
