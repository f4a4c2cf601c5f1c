"""A hand-written rule, served as a policy."""
