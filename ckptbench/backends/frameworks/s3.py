"""S3 through s3fs."""

from typing import Any

from ckptbench.backends.frameworks.streams import FsspecStreams
from ckptbench.backends.s3.backend import S3Backend

_CREDENTIALS = {
    "access_key_id": "key",
    "secret_access_key": "secret",
    "session_token": "token",
    "profile": "profile",
}
_OF_THE_CLIENT = {"region": "region_name", "ca_bundle": "verify"}


class S3fsBackend(FsspecStreams, S3Backend):
    protocol = "s3"

    def fsspec_options(self) -> dict[str, Any]:
        given, client = self.target.options, self.config.client_spec
        options: dict[str, Any] = {
            name: given[option].strip() for option, name in _CREDENTIALS.items() if option in given
        }
        options["endpoint_url"] = self.target.endpoint_url
        options["client_kwargs"] = {
            name: given[option] for option, name in _OF_THE_CLIENT.items() if option in given
        }
        options["requester_pays"] = self.requester_pays
        options["s3_additional_kwargs"] = self.on_write
        # Several compatible stores break under botocore's default checksums.
        options["config_kwargs"] = {
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        }
        if style := given.get("addressing_style"):
            options["config_kwargs"]["s3"] = {"addressing_style": style.lower()}
        if self.config.part_size_bytes not in (0, client.default_part_bytes):
            options["default_block_size"] = self.config.part_size_bytes
        if self.config.concurrency != client.default_concurrency:
            options["max_concurrency"] = self.config.concurrency
        if self.config.fsspec_cache:
            options["default_cache_type"] = self.config.fsspec_cache
        return options
