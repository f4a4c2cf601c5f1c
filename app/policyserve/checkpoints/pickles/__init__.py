"""Read pickles and RLlib's other saved forms without running their code."""
