"""Objects in S3, Google Cloud Storage and Azure, behind the little of `pathlib` that we use."""
