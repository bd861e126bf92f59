import pytest
import torch

pytestmark = pytest.mark.mpi


def double(value):
    return 2 * value


def test_calls_and_handlers_show_in_the_profiler(rpc):
    me = rpc.get_worker_info().name
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=every_thread) as profile:
        assert rpc.rpc_sync(me, double, (1,)) == 2
        assert rpc.rpc_async(me, double, (2,)).wait() == 4
        assert rpc.remote(me, double, (3,)).to_here() == 6
    names = {event.name for event in profile.events()}
    kinds = ("rpc_sync", "rpc_async", "remote", "rpc_handler")
    assert names >= {f"{kind}#double({me} -> {me})" for kind in kinds}
