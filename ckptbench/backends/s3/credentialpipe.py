"""Hand boto3's credentials to AWS's connector, which by itself finds only some kinds of them.

The connector gets a profile whose `credential_process` reads one line from a pipe. So roles and
SSO work as in boto3, they are renewed in a long run, and no key is written to a disk.
"""

import json
import os
import select
import shlex
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

_PROFILE = "ckptbench-pipe"
# boto3 renews credentials at the latest this long before they expire.
_SURELY_VALID = timedelta(minutes=10)
_READ_WITHIN_MS = 1000


class CredentialPipe:
    def __init__(self, session: Any) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="credentials-")
        pipe, self._config = (Path(self._folder.name, name) for name in ("pipe", "config"))
        os.mkfifo(pipe, 0o600)
        command = shlex.join(["head", "-n", "1", str(pipe)])
        self._config.write_text(f"[profile {_PROFILE}]\ncredential_process = {command}\n")
        threading.Thread(target=_serve, args=(pipe, session), daemon=True).start()

    @property
    def variables(self) -> dict[str, str]:
        """With these set, a client that is made finds the pipe in its default chain."""
        return {"AWS_CONFIG_FILE": str(self._config), "AWS_PROFILE": _PROFILE}


def _serve(pipe: Path, session: Any) -> None:
    while pipe.is_fifo():
        # A failure leaves the line empty, and the connector then fails for lack of credentials.
        with suppress(Exception), open(os.open(pipe, os.O_WRONLY), "w") as reader:
            print(_line(session), file=reader, flush=True)
            hang_up = select.poll()  # To open the pipe again now would answer this reader twice.
            hang_up.register(reader, select.POLLERR)
            hang_up.poll(_READ_WITHIN_MS)


def _line(session: Any) -> str:
    keys = session.get_credentials().get_frozen_credentials()
    answer = {"Version": 1, "AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key}
    if keys.token:
        answer["SessionToken"] = keys.token
        answer["Expiration"] = f"{datetime.now(UTC) + _SURELY_VALID:%Y-%m-%dT%H:%M:%SZ}"
    return json.dumps(answer)
