"""Stands for ComfyUI's process: it starts Ray and two actors, and reports what is left of them.

They import no torch, so a start takes seconds. The argument says how it ends: by "free", "execv"
or "kill", or after a second "idle". It inherits orphans, as process 1 of a container does.
"""

import ctypes
import json
import os
import runpy
import sys
import time
from pathlib import Path

import psutil

runpy.run_path(str(Path(__file__).parents[2] / "__main__.py"))["register"]()

from shardweave.sharding.cluster import client, processes  # noqa: E402
from shardweave.sharding.cluster.transport import DirectTransport  # noqa: E402
from shardweave.sharding.errors import ShardweaveError  # noqa: E402

PR_SET_CHILD_SUBREAPER = 36


def below():
    return psutil.Process().children(recursive=True)


def wakings():
    files = (file for process in below() for file in Path(f"/proc/{process.pid}/task").iterdir())
    return sum(psutil.Process(int(file.name)).num_ctx_switches().voluntary for file in files)


def start_and_end(ending):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.monotonic()
    transport = DirectTransport()
    try:
        transport.spawn(("cpu", "cpu"), {})
        report = {"processes": len(below())}
    except ShardweaveError as error:
        report = {"error": str(error), "seconds": time.monotonic() - began}
    folder = str(transport._broker.folder)
    if ending == "idle":
        time.sleep(0.5)
        before = wakings()
        time.sleep(1)
        report["wakings"] = wakings() - before
    if ending == "kill":  # nobody is left to end the others
        started = below()
        transport._broker.close = lambda: None
        transport._broker._process.kill()
        transport._sockets.close()
        processes.wait(started, 10)
        report["survivors"] = [each.cmdline() for each in started if processes.running(each)]
        processes.end(started)
        for process in below():
            process.wait()
        del transport._broker.close
    if ending == "execv":
        os.execv(sys.executable, [sys.executable, __file__, "restarted", folder])
    transport.close()
    return report, folder


if sys.argv[1] == "restarted":
    client.reap_earlier_broker()
    report, folder = {}, sys.argv[2]
else:
    report, folder = start_and_end(sys.argv[1])
left = [process.name() for process in below()] + [folder] * os.path.exists(folder)
print("\n" + json.dumps(report | {"left": left}))
