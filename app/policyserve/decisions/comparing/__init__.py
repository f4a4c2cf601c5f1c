"""From the episodes of two policies to an interval for what one earns more than the other."""
