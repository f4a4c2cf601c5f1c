"""Old-stack policies that no graph of ours reproduces. The installed RLlib runs them."""
