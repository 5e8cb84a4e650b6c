"""The one `Runtime` of this ComfyUI. Making it starts nothing."""

from __future__ import annotations

import atexit

from ..sharding.cluster import transport
from ..sharding.cluster.pool import Pool
from ..sharding.host.runtime import Runtime

RUNTIME = Runtime(Pool(transport.connect))
atexit.register(RUNTIME.pool.close)
