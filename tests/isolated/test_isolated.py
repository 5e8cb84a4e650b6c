"""Runs each `inside_*.py` in a network and mount namespace of its own, which has only loopback."""

import sys

import pytest

from shardweave.sharding.cluster import privacy
from support.cluster import LOOPBACK, addresses_used_by, stays_among_the_two

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Namespaces are Linux's.")


def test_the_embedded_pool_uses_no_address_but_loopback(tmp_path):
    folder = privacy.make_folder()
    variables = privacy.environment(folder, {})
    description = folder / "ray_bootstrap_config.yaml"
    # First, that Ray will not ask the cloud metadata addresses which provider it runs on.
    assert (variables["HOME"], variables["RAY_USAGE_STATS_ENABLED"]) == (str(folder), "0")
    assert "type: local" in description.read_text()
    description.unlink()
    folder.rmdir()

    found = addresses_used_by("inside_private.py", tmp_path, "connect,bind,sendto,sendmmsg")
    assert {"127.0.0.1"} <= found <= LOOPBACK


def test_a_cluster_of_two_machines(tmp_path):
    assert stays_among_the_two("inside_cluster.py", tmp_path)
