from tests.support.command import ONCE, ROOT, TINY

PLUGIN = """
from msgspec import structs
from ckptbench.backends.local import LocalBackend

class Shelf(LocalBackend):
    def __init__(self, target, config, meter):
        folder = target.place.removeprefix("shelf://")
        super().__init__(structs.replace(target, place=folder), config, meter)
"""


def test_an_installed_package_adds_a_backend(cli, tmp_path):
    site = tmp_path / "site"
    (site / "shelf-1.dist-info").mkdir(parents=True)
    (site / "shelf.py").write_text(PLUGIN)
    (site / "shelf-1.dist-info/METADATA").write_text("Name: shelf\nVersion: 1\n")
    (site / "shelf-1.dist-info/entry_points.txt").write_text(
        "[ckptbench.backends]\nshelf=shelf:Shelf"
    )
    arguments = ("--target", f"shelf://{tmp_path}", "--strategy", "async", "--json", *TINY, *ONCE)
    [case] = cli("run", *arguments, env={"PYTHONPATH": f"{ROOT}:{site}"}).json["cases"]
    assert case["config"]["backend"] == "shelf" and case["loads"][0]["verified"]
