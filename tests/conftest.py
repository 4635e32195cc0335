"""Keep every test on loopback, and offer the servers and the command as fixtures."""

import os
import shutil
import signal
import uuid
from contextlib import suppress

import pytest
from hypothesis import settings

from tests.support.command import Ckptbench
from tests.support.warm import remember_boto_models

OF_CLOUDS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMU")
for name in list(os.environ):
    if name.startswith((*OF_CLOUDS, "CKPTBENCH_", "SLURM_", "GITHUB_STEP")):
        del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Hundreds of commands would each compile it all.
os.environ.update(
    AWS_ACCESS_KEY_ID="test-key-id",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",  # The others ask a metadata address.
    NO_GCE_CHECK="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    no_proxy="127.0.0.1",
    NO_COLOR="1",
)
# A shell starts a background job with Ctrl-C ignored, and every command would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
with suppress(ImportError):
    remember_boto_models()
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


LONGEST = (
    "tests/launch",
    "tests/rank/engines",
    "tests/test_docs",
    "tests/backends/local/test_mounts",
)


def pytest_report_header():
    return f"S3 server: {'MinIO' if shutil.which('minio') else 'moto, as MinIO is not on the PATH'}"


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


@pytest.fixture
def cli(tmp_path):
    """The real command, in a folder of its own."""
    with Ckptbench(tmp_path) as command:
        yield command


@pytest.fixture(scope="session")
def s3_server():
    from tests.support import servers

    with servers.s3() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    from tests.support import servers

    with servers.gcs() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    from tests.support import servers

    with servers.azure() as server:
        yield server


@pytest.fixture
def azure(azure_server):
    return azure_server.child(uuid.uuid4().hex)


@pytest.fixture(scope="session")
def garage_server():
    from tests.support.garage import garage

    with garage() as server:
        yield server


@pytest.fixture
def garage(garage_server):
    return garage_server.child(uuid.uuid4().hex)


@pytest.fixture
def s3(s3_server):
    """A fresh prefix."""
    return s3_server.child(uuid.uuid4().hex)


@pytest.fixture
def gcs(gcs_server):
    return gcs_server.child(uuid.uuid4().hex)


@pytest.fixture
def local(tmp_path):
    from ckptbench.planning.targets import Target

    (tmp_path / "target").mkdir()
    return Target(name="local", backend="local", place=str(tmp_path / "target"))


@pytest.fixture(params=["local", "s3", "gcs"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def mountpoint(tmp_path):
    """A mount with the rules of Mountpoint for S3."""
    from tests.support.bucketmount import bucket_mount

    with bucket_mount(tmp_path / "bucket") as mounted:
        yield mounted
        assert mounted.seen("out-of-order") == []


@pytest.fixture
def mounted(mountpoint):
    from ckptbench.planning.targets import Target

    return Target(name="local", backend="local", place=str(mountpoint.path))
