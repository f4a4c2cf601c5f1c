"""Prove that a policy acts as RLlib does: the references and the comparison."""
