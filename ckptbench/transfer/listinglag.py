"""Some stores list a new file only after a while, although they serve it at once."""

import secrets
import time
from contextlib import suppress

from ckptbench.backends.base import Backend
from ckptbench.errors import RejectedError

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
_LONGEST_LAG_S = 60.0


class ListingLag:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_suspected = backend.may_list_late
        """Until a listing has shown a new file at once."""
        self._was_seen = False

    def note(self) -> None:
        """Note that a listing has left out a file that is there."""
        self.is_suspected = self._was_seen = self._backend.may_list_late

    def test_on(self, key: str) -> None:
        """Find out with a file that has just been written, which spares a `wait` its own."""
        if self.is_suspected:
            listing = self._backend.listing(key.rpartition("/")[0])
            self.is_suspected = self._was_seen = key not in listing

    def wait(self, folder: str = "") -> None:
        """Wait until listings show all that is written by now. A file in `folder` is the proof."""
        if not self.is_suspected:
            return
        backend, inside = self._backend, f"{folder}/.listed".lstrip("/")
        proof = f"{inside}/{secrets.token_hex(4)}"
        deadline_s = time.monotonic() + min(_LONGEST_LAG_S, backend.config.hang_timeout_s)
        with suppress(RejectedError):  # A full store must still be emptied.
            backend.put(proof, memoryview(b"?"))
            pause_s = _FIRST_PAUSE_S
            while proof not in backend.listing(inside) and time.monotonic() < deadline_s:
                self._was_seen = True
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            self.is_suspected = self._was_seen
            backend.delete([proof])
