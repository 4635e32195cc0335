"""`lean`, the ceiling's client: HTTP straight from and into memory, with TLS outside the GIL.

It sends only the requests with payload. boto3 and Google's client find the endpoint and the
credentials, and send all others.
"""
