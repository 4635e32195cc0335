"""The command, with ranks whose state lies behind a stand-in for a GPU.

Its memory is reached only through lanes and pinned buffers, so that a CPU runs all of the CUDA
path but `state/cuda.py`.
"""

import msgspec
import torch

from ckptbench.measure import rank
from ckptbench.measure.job import Job


class StandIn:
    name = uuid = "stand-in"

    def __init__(self):
        self._memory = []
        self.pinned = []

    def allocate(self, size_bytes):
        self._memory.append(torch.empty(size_bytes, dtype=torch.uint8))
        return self._memory[-1]

    def pin(self, memory):
        self.pinned.append(memory)

    def new_lane(self):
        return self

    def copy(self, copies):
        for source, destination in copies:
            sides = {each.untyped_storage().data_ptr() for each in (source, destination)}
            [host_side] = sides - {memory.data_ptr() for memory in self._memory}
            assert host_side in {memory.data_ptr() for memory in self.pinned}, "not pinned"
            destination.copy_(source)

    def synchronize(self):
        pass

    def peak_bytes(self):
        return sum(map(len, self._memory))


def main(link, payload):
    rank.measure(link, msgspec.json.decode(payload, type=Job), StandIn)


if __name__ == "__main__":
    from ckptbench.cli.main import main as command
    from ckptbench.control import ranks

    ranks.RANK_ENTRY = "tests.support.standin:main"
    command()
