"""Evaluating and recording: from an order to a spec, its shards, a summary and a report."""
