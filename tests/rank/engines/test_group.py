from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckptbench.rank.engines.group import _all_differ


@pytest.mark.parametrize(("gpus", "own"), [("abc", True), ("aba", False), ("a", True)])
def test_all_ranks_agree_on_whether_each_has_a_gpu_of_its_own_for_nccl(gpus, own):
    store = dist.HashStore()
    with ThreadPoolExecutor(len(gpus)) as ranks:
        answers = ranks.map(lambda gpu: _all_differ(store, gpu, len(gpus)), gpus)
        assert list(answers) == [own] * len(gpus)
