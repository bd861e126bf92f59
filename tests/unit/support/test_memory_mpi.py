from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import memory_mpi


@pytest.fixture
def job():
    with memory_mpi.Job(2, eager_bytes=4) as job:
        yield job


def test_real_teams_run_their_collectives(job):
    def run(team):
        team.barrier("a test")
        word = "x" * (team.rank + 1)
        return team.allgather(word, ""), team.gather(word, ""), team.broadcast(word, "", root=1)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, job.teams())
    assert first == (["x", "xx"], ["x", "xx"], "xx")
    assert second == (["x", "xx"], None, "xx")


def test_large_and_synchronous_sends_wait_for_their_receives_which_match_in_order(job):
    sender, receiver = (team.comm for team in job.teams())
    large = bytearray(b"early")
    sends = [sender.Isend(b"a", 1, 7), sender.Issend(b"b", 1, 8), sender.Isend(large, 1, 7)]
    assert [send.Test() for send in sends] == [True, False, False]
    assert job.unmatched(1) == 3
    large[:] = b"later"
    got = [bytearray(1), bytearray(5), bytearray(1)]
    receives = [receiver.Irecv(got[0], 0, 7), receiver.Irecv(got[1], 0, 7)]
    receives.append(receiver.Improbe().Irecv(got[2]))
    assert job.mpi.Request.Testall(sends + receives)
    assert got == [b"a", b"later", b"b"]
    assert not job.lent()


def test_a_receive_can_be_cancelled_or_too_small(job):
    sender, receiver = (team.comm for team in job.teams())
    cancelled, small = receiver.Irecv(bytearray(2), 0), receiver.Irecv(bytearray(1), 0)
    cancelled.Cancel()
    sender.Isend(b"ab", 1)
    assert cancelled.Test(status := job.mpi.Status())
    assert status.Is_cancelled()
    with pytest.raises(job.mpi.Exception, match="truncated"):
        small.Test()


def test_collectives_that_do_not_pair_up_fail_the_test():
    with pytest.raises(AssertionError, match="do not pair up"), memory_mpi.Job(2) as job:
        first, second = job.teams()
        first.comm.Ibarrier()
        second.comm.Ibcast(bytearray(1))
