"""Evaluating and recording: from a loaded job to a spec, its shards, a summary and a report."""
