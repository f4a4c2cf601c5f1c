"""A policy as a pure, batched function: input transforms, a network, action transforms."""
