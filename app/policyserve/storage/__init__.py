"""Local folders, `s3://` and `gs://` behind one path-like class. Only buckets need pyarrow."""

from policyserve.storage.location import Location, is_bucket, is_uri

__all__ = ["Location", "is_bucket", "is_uri"]
