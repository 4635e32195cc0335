import subprocess
import sys
import zipfile

from tests.support.command import ONCE, ROOT, TINY


def test_the_wheel_runs_outside_the_checkout_with_its_presets(cli, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    env = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONVERBOSE": "1"}
    done = cli("run", *TINY, *ONCE, "--json", env=env)
    assert done.json["status"] == "ok"
    assert (
        f"{tmp_path}/site/ckptbench/cli" in done.stderr and f"{ROOT}/ckptbench/" not in done.stderr
    )
