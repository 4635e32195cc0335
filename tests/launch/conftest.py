import pytest

from tests.support.hosts import two_hosts


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as pair:
        yield pair


@pytest.fixture
def unshared(hosts):
    """One path, which is another folder on each host."""
    return hosts[0].own.parent / "local"
