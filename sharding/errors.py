"""Every error that Shardweave raises on purpose. Each names its cause and a way out."""

from __future__ import annotations


class ShardweaveError(RuntimeError):
    """The base of the errors below."""


class SetupError(ShardweaveError):
    """The installation lacks something, or is too old."""


class SettingError(ShardweaveError):
    """There is no such setting, or it cannot have that value."""


class LayoutError(ShardweaveError):
    """The devices or degrees cannot be used as given."""


class CheckpointError(ShardweaveError):
    """The model file cannot be loaded."""


class FormatError(ShardweaveError):
    """A tensor's format does not allow that cut or join."""


class PatchError(ShardweaveError):
    """The workers cannot honour what a node has done. In a run, stock then computes instead."""


class AbsentWeightError(PatchError):
    """Code used a weight that is only on the workers, or that is sharded at that moment."""


class UpdatedError(PatchError):
    """Code has changed on disk since ComfyUI loaded it. Its notice takes these two fields."""

    cause = "An update"
    remedy = "After the restart, it uses all devices again."


class PlanError(ShardweaveError):
    """The model does not behave as its plan says, so a split would change the picture."""


class WorkerError(ShardweaveError):
    """A worker raised or died. The message carries its traceback, where there is one."""


class WorkerRaisedError(WorkerError):
    """Code on a worker raised an exception, which may be our fault, or the input's."""


class WorkerInStepError(WorkerRaisedError):
    """The workers have outlived the exception, with their weights. See Note [Errors in step]."""

    def __init__(self, message: str, wording: str = "", weight: str = "") -> None:
        super().__init__(message)
        self.wording = wording
        self.weight = weight


class WorkerLinkError(WorkerRaisedError):
    """torch's back end failed in mid-job. The next workers do without it."""

    def __init__(self, message: str, cause: str = "", remedy: str = "") -> None:
        super().__init__(message)
        self.cause = cause
        self.remedy = remedy


class WorkerMemoryError(WorkerError):
    """A worker ran out of memory."""


class WorkerStuckError(WorkerError):
    """The workers live, but did not finish a request that has a time limit."""
