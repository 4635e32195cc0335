"""The command, with half a second added to the part of each save that `SLOWED` names."""

import ctypes
import os
import time

from ckptbench.rank import loop as rank
from ckptbench.rank.engines.native import NativeEngine
from ckptbench.rank.saving import OpenSave
from ckptbench.rank.state.arena import Arena
from ckptbench.rank.state.state import State


def main(link, payload):
    owner, name, pause = {
        "gil": (NativeEngine, "write", hold_the_gil),
        "copy": (Arena, "copy_to", lambda: time.sleep(0.5)),
        "step": (State, "advance", lambda: ctypes.PyDLL(None).usleep(500_000)),
        "late": (Arena, "copy_to", lambda: time.sleep(0.5)),
    }[os.environ["SLOWED"]]
    if os.environ["SLOWED"] == "late":
        OpenSave.await_snapshot = lambda _: None
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (pause(), real(*arguments))[1])
    rank.main(link, payload)


def hold_the_gil():
    time.sleep(0.1)  # The trainer is in a step by now.
    ctypes.PyDLL(None).usleep(500_000)


if __name__ == "__main__":
    from ckptbench.app import main as command
    from ckptbench.runner import ranks

    ranks.RANK_ENTRY = "tests.support.slowed:main"
    command()
