"""The job folder, which is a job's only record."""
