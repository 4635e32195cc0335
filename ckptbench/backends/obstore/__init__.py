"""S3 and GCS with obstore, which moves the payload. The default client lists and deletes."""
