import json
import os
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from ckptbench.errors import UsageError
from ckptbench.workloads.catalog import load_workload
from ckptbench.workloads.shape import Shape
from tests.support.command import ONCE
from tests.support.hostile import Touches

TENSORS = {"a.weight": torch.ones(5, 3, dtype=torch.bfloat16), "steps": torch.tensor(7)}


def work_of(path, **settings):
    return load_workload(str(path)).resolve(Shape(**settings))


def outline(work):
    return {tensor.name: (tensor.dtype, tensor.shape) for tensor in work.tensors}


def test_safetensors_and_dcp_give_their_shapes(tmp_path):
    (tmp_path / "st").mkdir()
    save_file(TENSORS, tmp_path / "st/model.safetensors")
    with warnings.catch_warnings(action="ignore"):
        dcp.save(TENSORS | {"epoch": 3}, checkpoint_id=tmp_path / "dcp")
    for path in ("st", "st/model.safetensors", "dcp"):
        work = work_of(tmp_path / path)
        assert outline(work) == {"a.weight": ("bfloat16", (5, 3)), "steps": ("int64", ())}
        assert work.payload_bytes() == 38
    assert work_of(tmp_path / "st", optimizer="adam").payload_bytes() == 38 + 15 * 12


def test_any_folder_gives_its_sizes_and_runs_untouched(cli):
    folder = cli.folder / "old run"
    (folder / "deep").mkdir(parents=True)
    sizes = {"a.pt": 70_001, "deep/b.bin": 3, "empty": 0}
    for name, size in sizes.items():
        (folder / name).write_bytes(b"x" * size)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    options = ("--ranks", 4, "--engine", "native,torch,dcp", "--strategy", "async", "--json")
    cases = cli("run", "--workload", folder, *ONCE, *options).json["cases"]
    assert (cases[0]["payload_bytes"], cases[0]["files"]) == (70_004, 3)
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_no_code_runs_from_a_pickle_or_a_config(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    with pytest.raises(UsageError, match="damaged"):
        work_of(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="no remote code"):
        work_of(tmp_path / "config.json")
    assert not (tmp_path / "ran").exists()


def test_an_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version 1\noid sha256:0\n")
    with pytest.raises(UsageError, match=r"model\.safetensors.*Git LFS"):
        work_of(tmp_path)


def test_a_llama_config_gives_the_presets_own_tensors(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    config = {"model_type": "llama", "torch_dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config))
    assert work_of(tmp_path).tensors == work_of("llama3-8b").tensors


@pytest.mark.parametrize("split", [{}, {"tp": 2, "ep": 8}])
def test_a_config_with_experts_loads_its_ranks_as_the_preset_does(tmp_path, split):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    sizes |= {"num_key_value_heads": 8, "num_local_experts": 8, "vocab_size": 32000}
    config = {"model_type": "mixtral", "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    works = [work_of(each, ranks=64, **split) for each in (tmp_path, "mixtral-8x7b")]
    held = [sum(file.payload_bytes for file in work.files_of(0)) for work in works]
    assert works[0].parameters() == 46_702_792_704 and held[0] == held[1]


def test_layers_that_megatron_stacks_are_told_apart(tmp_path):
    stacked = {"decoder.layers.mlp.experts.experts.linear_fc1.weight": torch.ones(3, 2, 8, 4)}
    with warnings.catch_warnings(action="ignore"):
        dcp.save(stacked | {"decoder.layers.norm.weight": torch.ones(3, 4)}, checkpoint_id=tmp_path)
    work = work_of(tmp_path, ranks=6, pp=3, ep=2)
    assert (work.blocks, work.experts, work.payload_bytes()) == (3, 2, 4 * (192 + 12))


@pytest.mark.parametrize(
    ("more", "dtype"),
    [({}, "float32"), ({"quantization_config": {"quant_method": "mxfp4"}}, "bfloat16")],
)
def test_a_type_that_the_config_does_not_name_is_named_as_assumed(tmp_path, more, dtype):
    (path := tmp_path / "c.json").write_text(json.dumps({"model_type": "gpt2", **more}))
    workload = load_workload(str(path))
    work = workload.resolve(Shape())
    assert {tensor.dtype for tensor in work.tensors} == {dtype}
    assert f"{dtype} is assumed (--dtype" in workload.reading("c.json", work)


def test_a_dcp_folder_runs_on_as_many_ranks_as_wrote_it(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(TENSORS, checkpoint_id=tmp_path / "run" / "step-5")
    for rank in range(1, 16):
        (tmp_path / "run" / "step-5" / f"__{rank}_0.distcp").write_bytes(b"x")
    for path in ("run", "run/step-5", "run/step-5/.metadata"):
        assert load_workload(str(tmp_path / path)).default_ranks(Shape()) == 16


@pytest.mark.skipif("true" not in map(os.getenv, ("CI", "USE_HUB")), reason="downloads a model")
def test_a_real_model_with_tied_weights_plans_to_its_true_size_and_runs(cli):
    from huggingface_hub import hf_hub_download

    for name, command in (("config.json", "run"), ("model.safetensors", "plan")):
        path = hf_hub_download("google-t5/t5-small", name)
        options = ("--optimizer", "none", "--strategy", "sync", "--json")
        [case] = cli(command, "--workload", path, *options, *ONCE).json["cases"]
        # The file keeps a bias of 256 elements that the model has no use for.
        parameters = 60_506_624 + 256 * name.endswith("safetensors")
        assert (case["parameters"], case["payload_bytes"]) == (parameters, 4 * parameters)
