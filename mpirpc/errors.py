"""The errors that mpirpc raises. For a bad argument it raises Python's own, such as TypeError."""


class MpirpcError(RuntimeError):
    """The base class of all of mpirpc's errors."""


class LaunchError(MpirpcError):
    """The job cannot start: no MPI library, the wrong launcher, or ranks that disagree."""


class DeadlineError(MpirpcError, TimeoutError):
    """A wait outlasted its timeout."""


class WorkerLostError(MpirpcError):
    """The rank that was waited for has died or left."""


class LimitError(MpirpcError):
    """A call went past one of the limits in `Options`, or a rank had no memory or communicator."""


class SerializationError(MpirpcError):
    """An argument or a result could not be pickled or unpickled."""


class RemoteError(MpirpcError):
    """A remote traceback, chained as the cause of the exception that it belongs to."""


class CheckpointError(MpirpcError):
    """A checkpoint could not be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A file of the checkpoint is missing, or is not as it was written."""


class StateMismatchError(CheckpointError):
    """The state and the checkpoint have different keys or shapes. Nothing was loaded."""
