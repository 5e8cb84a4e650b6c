"""The one `Runtime` of this ComfyUI. Making it starts nothing."""

from __future__ import annotations

import atexit
import os

import folder_paths

from ..sharding.cluster import client, transport
from ..sharding.cluster.pool import Pool
from ..sharding.cluster.sources import Sources
from ..sharding.host import hidden_cards, kept_checks
from ..sharding.host.idling import IdleTimer
from ..sharding.host.readiness import Readiness
from ..sharding.host.runtime import Runtime

_SOURCES = Sources(os.path.dirname(os.path.abspath(folder_paths.__file__)))
_SOURCES.guard_the_pack()
RUNTIME = Runtime(Pool(transport.connect, _SOURCES.require_unchanged))
READINESS = Readiness(RUNTIME)
IDLE_TIMER = IdleTimer(RUNTIME)
RUNTIME.pool.fallbacks = kept_checks.KeptFallbacks()
RUNTIME.pool.after_start += [lambda: kept_checks.keep(RUNTIME.pool), IDLE_TIMER.check]
client.reap_earlier_broker()
atexit.register(RUNTIME.pool.close)
hidden_cards.leave_note()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RUNTIME.pool.disown)
