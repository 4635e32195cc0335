"""The changes that `diagnose` prints for a job on a GPU, pasted into such a job."""

from importlib import metadata

import pytest

from tests.advice.test_offers import Start, assert_each_rank_resumes, combinations
from tests.support.gpu import GPU

pytestmark = GPU
ON_A_GPU = ("device", "cuda")
STARTS = {
    "plain": Start("plain", "careful cuda", "torch", settings=(ON_A_GPU,)),
    "dcp": Start("dcp", "careful cuda", "dcp", settings=(ON_A_GPU,)),
    "lightning": Start("lightning", "one-rank cuda", "lightning", settings=(ON_A_GPU,)),
}


@pytest.mark.parametrize("name", STARTS)
def test_each_rank_gets_its_own_values_back_under_every_combination(tmp_path, name):
    offered = combinations(STARTS[name], {"torch": metadata.version("torch")})
    assert offered
    assert_each_rank_resumes(tmp_path, STARTS[name], list(offered.values()))
