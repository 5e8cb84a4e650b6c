"""What the simulation can find wrong."""


class Fault(BaseException):
    """Not an `Exception`, so that no fallback in ComfyUI or comfy-kitchen swallows it."""


class MixedDevices(Fault):
    """An operation's tensors are on several devices, or on another process's."""


class MissingKernel(Fault):
    """The card cannot do this."""


class Race(Fault):
    """Two streams use the same bytes, one of them writes, and no event orders them."""


class EarlyReuse(Fault):
    """Memory is handed out again while a stream may still use it."""


class CollectiveMismatch(Fault):
    """Two workers do not issue the same collectives in the same order."""


class OverReservation(Fault):
    """A worker's peak is above what was reserved for it."""


class LeftToStock(Fault):
    """A model has run in ComfyUI's own process, where the test did not expect that."""


class Crash(Fault):
    """The code under test raised an ordinary error, or a process ended."""
