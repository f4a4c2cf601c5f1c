"""Play a job's shards, in this process or on Ray."""
