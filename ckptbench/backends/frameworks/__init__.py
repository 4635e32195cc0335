"""The clients through which a framework reaches a bucket by itself: s3fs and gcsfs."""
