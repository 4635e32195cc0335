"""The `ckptbench` command's start, and `python -m ckptbench`."""

import os
import signal


def main() -> None:
    # Until a command has something to clean up, Ctrl-C just ends it, even within an import.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    from ckptbench import app as command

    command.main()


if __name__ == "__main__":
    main()
