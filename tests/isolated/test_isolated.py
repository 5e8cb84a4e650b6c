"""Runs each `inside_*.py` in a network and mount namespace of its own, which has only loopback."""

import subprocess
import sys

import pytest

from shardweave.sharding.cluster import privacy
from support.cluster import (
    LOOPBACK,
    addresses_in_trace,
    addresses_used_by,
    stays_among_the_two,
    traced,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Namespaces are Linux's.")

NAMING_AN_ADDRESS = "connect,bind,sendto,sendmsg,sendmmsg"
SENDING = """
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("127.0.0.2", 0))
udp.sendto(b"", ("127.0.0.3", 9))
udp.sendmsg([b""], [], 0, ("127.0.0.4", 9))
udp.connect(("127.0.0.5", 9))
"""


def test_the_trace_shows_each_way_to_name_an_address(tmp_path):
    command = traced([sys.executable, "-c", SENDING], tmp_path, NAMING_AN_ADDRESS)
    subprocess.run(command, check=True)
    assert addresses_in_trace(tmp_path) == {f"127.0.0.{number}" for number in (2, 3, 4, 5)}


def test_the_embedded_pool_uses_no_address_but_loopback(tmp_path):
    folder = privacy.make_folder()
    variables = privacy.environment(folder, {})
    description = folder / "ray_bootstrap_config.yaml"
    # First, that Ray will not ask the cloud metadata addresses which provider it runs on.
    assert (variables["HOME"], variables["RAY_USAGE_STATS_ENABLED"]) == (str(folder), "0")
    assert "type: local" in description.read_text()
    description.unlink()
    folder.rmdir()

    found = addresses_used_by("inside_private.py", tmp_path, NAMING_AN_ADDRESS)
    assert {"127.0.0.1"} <= found <= LOOPBACK


@pytest.mark.thorough
def test_an_awkward_or_full_temporary_folder(tmp_path):
    assert addresses_used_by("inside_temporary.py", tmp_path, NAMING_AN_ADDRESS) <= LOOPBACK


def test_a_cluster_of_two_machines(tmp_path):
    assert stays_among_the_two("inside_cluster.py", tmp_path, "-m", "not thorough")


@pytest.mark.thorough
def test_a_cluster_of_two_machines_with_its_faults(tmp_path):
    assert stays_among_the_two("inside_cluster.py", tmp_path)


@pytest.mark.thorough
def test_the_doctor_on_a_cluster(tmp_path):
    assert stays_among_the_two("inside_doctor.py", tmp_path)
