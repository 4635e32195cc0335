"""The command, on a host that is short of what `STRAINED` names, or slow at it."""

import errno
import os
import socket
import time

import torch.distributed as dist


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def strain_the_agent():
    from ckptbench.rank import agent

    preload = agent.preload
    agent.preload = lambda names: (preload(names), setattr(os, "fork", refusing(errno.EAGAIN)))


if __name__ == "__main__":
    from ckptbench.app import main

    if os.environ["STRAINED"] == "fork":
        strain_the_agent()
    elif os.environ["STRAINED"] == "accept":
        socket.socket.accept = refusing(errno.EMFILE)
    else:
        init = dist.init_process_group
        dist.init_process_group = lambda *some, **more: (time.sleep(3), init(*some, **more))
    main()
