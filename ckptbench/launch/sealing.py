"""Encrypt secrets for one receiver, where a launcher's own connection is the only way to it."""

import base64
import hashlib

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey


class Seal:
    """One side of a key exchange. Each side makes one, and sends the other its `public_key`."""

    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def shared_with(self, public_key: bytes) -> Fernet:
        """Make the cipher that only the two sides have."""
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(public_key))
        return Fernet(base64.urlsafe_b64encode(hashlib.sha256(shared).digest()))
