import pytest

from tests.chaos.cluster import Cluster


@pytest.fixture(scope="package")
def shared_cluster(shallow_folder):
    with Cluster(shallow_folder) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Whole when the test begins. It must be clean when the test ends."""
    shared_cluster.heal()
    yield shared_cluster
    shared_cluster.restart_dead()
    shared_cluster.client.assert_clean()
