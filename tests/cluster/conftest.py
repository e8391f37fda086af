"""These tests run on the cluster that KUBECONFIG names: `make test-cluster IMAGE=...`.

Each file makes and deletes one namespace, and its tests run in order. CLUSTER_REDIS_IMAGE,
CLUSTER_INGRESS_CLASS and CLUSTER_INGRESS_URL replace the chart's Redis image, the first
IngressClass and the address that the Ingress reports.
"""

import secrets
import shutil
from pathlib import Path

import pytest

from tests.cluster.release import API_KEY, IMAGE, Release
from tests.support.checkpoints import build_qwen


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """Two sets of weights for one architecture, in shards that each fit into a ConfigMap."""
    if not IMAGE:
        pytest.skip("needs a cluster: make test-cluster IMAGE=...")
    folders = {name: tmp_path_factory.mktemp(name) for name in ("first", "second")}
    for seed, folder in enumerate(folders.values()):
        build_qwen(folder, sharded=True, seed=seed)
        shutil.copy(Path(__file__).with_name("sitecustomize.py"), folder)
    return folders


@pytest.fixture(scope="module")
def uninstalled(models, tmp_path_factory):
    """A namespace with the weights and an API key."""
    release = Release(f"baton-test-{secrets.token_hex(3)}", tmp_path_factory.mktemp("release"))
    release.kubectl("create", "namespace", release.namespace)
    try:
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        release.kubectl("label", "namespace", release.namespace, restricted)
        for name, folder in models.items():
            release.store(name, folder)
        release.kubectl("create", "secret", "generic", "keys", f"--from-literal=api-keys={API_KEY}")
        yield release
    finally:
        print(release.kubectl("get", "pods"))
        release.kubectl("delete", "namespace", release.namespace, "--wait=false")
