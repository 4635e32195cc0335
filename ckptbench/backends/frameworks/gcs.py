"""GCS through gcsfs."""

import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from google.auth.credentials import AnonymousCredentials

from ckptbench.backends.frameworks.streams import FsspecStreams
from ckptbench.backends.gcs.backend import GcsBackend


class GcsfsBackend(FsspecStreams, GcsBackend):
    protocol = "gs"

    def fsspec_options(self) -> dict[str, Any]:
        credentials = self.session.credentials
        is_anonymous = isinstance(credentials, AnonymousCredentials)
        options: dict[str, Any] = {"token": "anon" if is_anonymous else credentials}
        if endpoint_url := self.target.endpoint_url or os.environ.get("STORAGE_EMULATOR_HOST"):
            # With this on, gcsfs asks Google about the bucket, whatever the endpoint.
            os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
            options["endpoint_url"] = endpoint_url
        if project := self.target.options.get("user_project"):
            options["requester_pays"] = project
        if self.config.part_size_bytes not in (0, self.config.client_spec.default_part_bytes):
            options["block_size"] = self.config.part_size_bytes
        return options

    @contextmanager
    def own_stream(self, key: str, mode: str) -> Iterator[IO[bytes]]:
        """Since 2026 gcsfs reads ahead by a fetcher of its own, which passes the cache's by."""
        with super().own_stream(key, mode) as file:
            if prefetcher := getattr(getattr(file, "cache", None), "_prefetcher", None):
                producer = prefetcher.producer
                producer.fetcher = partial(self._timed_read, producer.fetcher)
            yield file

    async def _timed_read(
        self, fetch: Callable[..., Awaitable[bytes]], *arguments: int, **named: int
    ) -> bytes:
        start_s = time.monotonic()
        data = await fetch(*arguments, **named)
        self.meter.record("get", len(data), start_s, threading.get_ident())
        return data
