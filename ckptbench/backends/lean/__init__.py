"""`lean`, the ceiling's client: libcurl, straight from and into memory.

It sends only the requests with payload. boto3 and Google's client find the endpoint and the
credentials, and send all others.
"""
