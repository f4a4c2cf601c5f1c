"""The reference: RLlib restores a checkpoint and plays it, and we record what it does.

This package runs in our own process, or alone in the owner's interpreter. So it imports nothing
else of policyserve, and needs only Python 3.7, NumPy and any Ray from 1.3 on. It starts no cluster.
"""
