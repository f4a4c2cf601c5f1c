"""From a job's episodes to its scores, comparisons and report."""
