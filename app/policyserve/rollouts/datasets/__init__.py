"""Write a log of steps in a dataset format."""

VERSION_STAMP = {"policyserve.format_version": "1"}
"""In the metadata of Parquet files, which are often copied away from their job's spec."""
