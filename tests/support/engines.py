"""A user's own engine, and plug-ins as an installed package registers them."""

from tests.support.command import ROOT

PLAIN = """
import os, torch, torch.distributed as dist

def save(state, folder):
    with open(f"{folder}/{dist.get_rank()}.pt", "wb") as file:
        torch.save(state, file)

def load(state, folder):
    for name, tensor in torch.load(f"{folder}/{dist.get_rank()}.pt").items():
        state[name].copy_(tensor)
"""


def engine_file(cli, text, name="mine.py"):
    (cli.folder / name).parent.mkdir(exist_ok=True)
    (cli.folder / name).write_text(text)
    return name


def install(folder, group, entry):
    """Register an entry point for the modules in a folder. Returns the variables that find it."""
    (folder / "plugin-1.dist-info").mkdir()
    (folder / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (folder / "plugin-1.dist-info/entry_points.txt").write_text(f"[{group}]\n{entry}")
    return {"PYTHONPATH": f"{ROOT}:{folder}"}
