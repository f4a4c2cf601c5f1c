"""Who acts in an episode."""
