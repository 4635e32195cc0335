"""Garage, a second dialect of S3, on loopback."""

import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from ckptbench.planning.targets import Target
from ckptbench.runner.sandbox import free_port
from tests.support.command import wait_until
from tests.support.needs import server

CONFIG = """\
metadata_dir = "{folder}/meta"
data_dir = "{folder}/data"
db_engine = "sqlite"
replication_factor = 1
rpc_bind_addr = "127.0.0.1:{rpc}"
rpc_public_addr = "127.0.0.1:{rpc}"
rpc_secret = "{secret}"

[s3_api]
s3_region = "garage"
api_bind_addr = "127.0.0.1:{port}"
"""


@contextmanager
def garage():
    key, secret, port = f"GK{secrets.token_hex(12)}", secrets.token_hex(32), free_port()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "garage.toml")
        config.write_text(CONFIG.format(folder=folder, rpc=free_port(), port=port, secret=secret))
        command = [server("garage"), "-c", config]

        def ask(words, check=True):
            return subprocess.run(
                [*command, *words.split()], capture_output=True, text=True, check=check
            )

        with subprocess.Popen([*command, "server"], stderr=subprocess.DEVNULL) as running:
            try:
                wait_until(lambda: ask("status", check=False).returncode == 0)
                ask(f"layout assign -z one -c 10G {ask('node id -q').stdout[:16]}")
                ask("layout apply --version 1")
                ask(f"key import --yes {key} {secret}")
                ask("bucket create tests")
                ask(f"bucket allow --read --write tests --key {key}")
                options = {"access_key_id": key, "secret_access_key": secret, "region": "garage"}
                endpoint = f"http://127.0.0.1:{port}"
                yield Target(
                    name="s3",
                    backend="s3",
                    place="s3://tests",
                    endpoint_url=endpoint,
                    options=options,
                )
            finally:
                running.kill()
