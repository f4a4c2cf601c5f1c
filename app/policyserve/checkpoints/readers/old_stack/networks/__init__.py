"""The three ways to run an old-stack network: as a graph, as RLlib's Policy, as an RLModule."""
