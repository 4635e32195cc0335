"""Azure through adlfs."""

import os
from typing import Any

import fsspec

from ckptbench.backends.azure.account import forget_variables
from ckptbench.backends.azure.backend import AzureBackend
from ckptbench.backends.frameworks.streams import FsspecStreams


class AdlfsBackend(FsspecStreams, AzureBackend):
    protocol = "az"

    def fsspec_options(self) -> dict[str, Any]:
        account = self.account
        options: dict[str, Any] = {}
        if account.identity:
            given = {k: v for k, v in self.target.options.items() if k.endswith(("_id", "_secret"))}
            host = account.url.partition("://")[2]
            options = {"account_name": account.name, "account_host": host, "anon": False}
            forget_variables()
            if "client_secret" in given:
                options |= given
            elif "client_id" in given:
                os.environ["AZURE_CLIENT_ID"] = given["client_id"]
        else:  # Only a connection string takes an endpoint with a path, or with plain HTTP.
            parts = {
                "BlobEndpoint": account.url,
                "AccountName": account.key and account.name,
                "AccountKey": account.key,
                "SharedAccessSignature": account.sas_token,
            }
            options["connection_string"] = ";".join(f"{k}={v}" for k, v in parts.items() if v)
        if self.config.part_size_bytes not in (0, self.config.client_spec.default_part_bytes):
            options["blocksize"] = self.config.part_size_bytes
        return options

    def share_access(self) -> None:
        super().share_access()
        fsspec.config.conf.setdefault("abfs", {}).update(self.fsspec_options())
