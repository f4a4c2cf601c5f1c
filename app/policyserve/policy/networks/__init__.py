"""The network inside a policy function, whichever runtime and device run it."""
