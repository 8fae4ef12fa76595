"""The sources of env batches: copies in this process, copies in workers, and native tasks."""
