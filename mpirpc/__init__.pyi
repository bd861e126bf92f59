# The one list of the public names: type checkers read it, and so does `__init__.py`.
# `distributed` and `joblib` are left out, since importing them registers a backend.

from mpirpc import autograd as autograd
from mpirpc import checkpoint as checkpoint
from mpirpc import compat as compat
from mpirpc import errors as errors
from mpirpc import functions as functions
from mpirpc import huggingface as huggingface
from mpirpc import nn as nn
from mpirpc import optim as optim
from mpirpc import sharding as sharding
from mpirpc import weights as weights
from mpirpc._mpi.health.diagnosis import diagnose as diagnose
from mpirpc.errors import CheckpointError as CheckpointError
from mpirpc.errors import DeadlineError as DeadlineError
from mpirpc.errors import LaunchError as LaunchError
from mpirpc.errors import LimitError as LimitError
from mpirpc.errors import MpirpcError as MpirpcError
from mpirpc.errors import RemoteError as RemoteError
from mpirpc.errors import SerializationError as SerializationError
from mpirpc.errors import WorkerLostError as WorkerLostError
from mpirpc.rpc._actors.group import ActorGroup as ActorGroup
from mpirpc.rpc._actors.handle import Actor as Actor
from mpirpc.rpc._actors.handle import get_actor as get_actor
from mpirpc.rpc._api import cancelled as cancelled
from mpirpc.rpc._api import get_worker_info as get_worker_info
from mpirpc.rpc._api import init_rpc as init_rpc
from mpirpc.rpc._api import put as put
from mpirpc.rpc._api import remote as remote
from mpirpc.rpc._api import rpc_all as rpc_all
from mpirpc.rpc._api import rpc_all_async as rpc_all_async
from mpirpc.rpc._api import rpc_async as rpc_async
from mpirpc.rpc._api import rpc_sync as rpc_sync
from mpirpc.rpc._api import shutdown as shutdown
from mpirpc.rpc._api import stats as stats
from mpirpc.rpc._api import workers as workers
from mpirpc.rpc._executor.executor import Executor as Executor
from mpirpc.rpc._handles.rref import RRef as RRef
from mpirpc.rpc._handles.waits import as_completed as as_completed
from mpirpc.rpc._handles.waits import wait as wait
from mpirpc.rpc._options import Options as Options
from mpirpc.rpc._options import Pickler as Pickler
from mpirpc.rpc._options import SharedMemoryPickler as SharedMemoryPickler
from mpirpc.rpc._streams.consumer import rpc_stream as rpc_stream
from mpirpc.rpc._workers import WorkerInfo as WorkerInfo

__version__: str
