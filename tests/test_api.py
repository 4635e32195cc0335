import pytest

import ckptbench

TINY = {
    "workload": "gb",
    "size_per_rank": "64KiB",
    "iterations": 2,
    "step_time": 0,
    "device": "cpu",
}


def test_run_load_and_tabulate(tmp_path):
    path = tmp_path / "r.json"
    result = ckptbench.run(target=tmp_path, ranks=[1, 2], strategy="sync", output=path, **TINY)
    assert ckptbench.load_results(path) == ckptbench.load_results([path]) == [result]
    assert len(ckptbench.to_dataframe(path, by="case")) == 2
    assert list(ckptbench.to_dataframe(result, by="case")["ranks"]) == [1, 2]
    samples = ckptbench.to_dataframe([result]).query("not warmup and ranks == 2")
    assert samples["save_s"].median() == pytest.approx(result.cases[1].summary.save_s.median)


def test_errors_are_raised_and_a_failure_keeps_its_result(tmp_path):
    with pytest.raises(ckptbench.UsageError, match="did you mean 'ranks'"):
        ckptbench.run(rank=2)
    (tmp_path / "file").touch()
    with pytest.raises(ckptbench.RunError, match="cannot be used") as caught:
        ckptbench.run(target=tmp_path / "file/below", **TINY)
    assert caught.value.result.status == "failed"
    assert ckptbench.run(target=tmp_path / "file/below", check=False, **TINY).exit_code == 2
