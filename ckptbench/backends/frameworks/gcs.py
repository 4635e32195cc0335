"""GCS through gcsfs."""

import os
from typing import Any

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
