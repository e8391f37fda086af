"""The chart's values for the prefix cache's tiers."""

from tests.support.chart import LEAST, container, pods, render, template

SSD = {"hostPath": {"path": "/mnt/ssd/baton"}}


def test_a_host_cache_is_added_to_its_pools_memory_and_a_disk_cache_is_mounted():
    decode = {"hostCacheGiB": 100, "diskCache": {"volume": SSD, "sizeGiB": 2000}}
    decode["resources"] = {"limits": {"memory": "20.5G"}}
    manifests = render({"decode": decode})
    worker, plain = container(manifests, "decode"), container(manifests, "prefill")
    flags = {"--kv-offloading-size=100", "--disk-cache-dir=/prefixes", "--disk-cache-size=2000"}
    assert flags <= set(worker["args"]) and not flags & set(plain["args"])
    assert worker["resources"]["requests"]["memory"] == f"{116 * 1024}Mi"
    assert worker["resources"]["limits"]["memory"] == f"{19551 + 100 * 1024}Mi"
    assert plain["resources"]["requests"]["memory"] == "16Gi"
    assert {"name": "prefixes", "mountPath": "/prefixes"} in worker["volumeMounts"]
    assert {"name": "prefixes"} | SSD in dict(pods(manifests))["baton-decode"]["volumes"]


def test_a_disk_cache_without_a_host_cache_does_not_render():
    assert "set hostCacheGiB" in template({"worker": {"diskCache": {"volume": SSD}}}, *LEAST).stderr
