"""A reader for each kind of source. Each gives a plan for every module, and a map of agents."""
