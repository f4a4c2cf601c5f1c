"""What an episode remembers between steps, and the token that carries it."""
