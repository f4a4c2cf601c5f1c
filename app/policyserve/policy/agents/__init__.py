"""All the agents of a multi-agent env, acting in one call an env step."""
