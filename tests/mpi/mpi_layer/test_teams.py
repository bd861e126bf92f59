"""Teams and their monitor, while every rank stays alive. Deaths are in tests/jobs."""

import contextlib
import gc
import os
import signal
import threading
import tracemalloc
import weakref

import pytest

from mpirpc._mpi import library, registry
from mpirpc._mpi.health import diagnosis, monitor_thread
from mpirpc._mpi.teams import create, opening, subsets
from mpirpc._mpi.teams.create import open_subteam, open_team
from mpirpc._mpi.teams.team import Team
from mpirpc._mpi.waiting import wait_until
from mpirpc.errors import DeadlineError, LimitError, MpirpcError
from tests.support import injection

pytestmark = [pytest.mark.mpi, pytest.mark.near_mpi]


@pytest.fixture
def team():
    team = open_team("test", timeout=60)
    yield team
    team.close()


@pytest.fixture
def become_strangers(team):
    """A function after which the ranks share no monitor."""
    usual = monitor_thread.monitors

    def forget():
        team.close()
        monitor_thread.monitors = {}

    yield forget
    if (made := monitor_thread.monitors) is not usual:  # they too must end in order at exit
        usual.update({(-id(each),): each for each in made.values()})
        monitor_thread.monitors = usual


def meet(world):
    assert wait_until(world.Ibarrier().Test, 60)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("mpirpc")]


def test_values_travel(team):
    assert team.allgather(("from", team.rank), "x") == [("from", r) for r in range(team.size)]
    assert team.broadcast(team.rank * "ab", "x", root=1) == "ab"
    assert team.gather(team.rank, "x") == (list(range(team.size)) if team.rank == 0 else None)


@pytest.mark.parametrize("closes_first", [False, True])
def test_a_collective_that_timed_out_leaves_nothing_for_later_teams(world, team, closes_first):
    """MPI would give the absent ranks its communicator again, with the unread messages on it."""
    failed = open_team("test", timeout=60)
    if world.rank > 0 and closes_first:
        failed.close()
    meet(world)
    if world.rank == 0:
        failed.timeout = 0.05
        with pytest.raises(DeadlineError):
            failed.barrier("x")
    meet(world)
    failed.close()
    for _ in range(100):
        open_subteam(team, [team.rank], "one more").close()
    assert failed.comm != library.start().COMM_NULL
    others = world.Split(world.rank > 0)
    later = open_team("test", others, timeout=60)
    assert later.allgather(later.rank, "x") == list(range(later.size))
    later.close()
    others.Free()


def test_the_monitor_thread_lasts_as_long_as_the_last_team():
    before = our_threads()
    first, second = open_team("first"), open_team("second")
    child = open_subteam(first, range(first.size), "child")
    first.close()
    second.close()
    assert our_threads().count("mpirpc-monitor") == 1
    child.barrier("a subteam outlives its parent")
    child.close()
    child.close()
    assert our_threads() == before


@pytest.mark.parametrize("on_subteam", [False, True])
def test_a_timeout_names_the_rank_that_never_entered_and_shows_its_stack(world, team, on_subteam):
    late = world.size - 1
    used = open_subteam(team, range(late, -1, -1), "reversed") if on_subteam else team
    used.barrier("an earlier one")
    if world.rank != late:
        used.enter("x")
        request = used.comm.Ibarrier()
    meet(world)  # so that no other rank is merely slow to enter
    if world.rank != late:
        with pytest.raises(DeadlineError, match=f"x timed out after 0.2 s: rank {late} never") as e:
            used.wait([request], "x", timeout=0.2)
        assert f"rank {late}, MainThread" in str(e.value)
    meet(world)
    if world.rank == late:
        used.barrier("x")
    meet(world)
    used.close()


def test_a_timeout_on_messages_names_only_the_peers_still_awaited(world, team):
    late = world.size - 1
    if team.rank == 0:
        peers, into = list(range(1, team.size)), [bytearray(1) for _ in range(late)]
        requests = [team.comm.Irecv(data, peer) for data, peer in zip(into, peers, strict=True)]
        assert wait_until(lambda: all(request.Get_status() for request in requests[:-1]), 60)
        with pytest.raises(DeadlineError, match=f"recv timed out .* waiting for rank {late}\n"):
            team.wait(requests, "recv", timeout=0.1, peers=peers, keep=into)
        requests[-1].Cancel()
        library.start().Request.Waitall(requests)
    elif team.rank != late:
        team.comm.Send(b"x", 0)
    meet(world)


@pytest.mark.parametrize("absent", [0, 1])
def test_making_a_subteam_has_a_deadline(world, team, absent, monkeypatch):
    monkeypatch.setattr(create, "_TAGS", 1)  # so that a later one meets what this one leaves
    # The ranks that do come must all be there before the first of them times out.
    team.timeout = 0.2 if team.rank == absent else 1.5
    if team.rank != absent:
        with pytest.raises(DeadlineError, match=f"start of part .*: rank {absent} never entered"):
            open_subteam(team, range(team.size), "part")
    meet(world)
    if team.rank == absent:  # too late: it must not be left waiting for those that gave up
        with pytest.raises(DeadlineError):
            open_subteam(team, range(team.size), "part")
    meet(world)
    team.timeout = 60
    later = open_subteam(team, range(team.size), "later")
    assert later.allgather(later.rank, "x") == list(range(team.size))
    later.close()


def test_a_roll_call_brings_each_ranks_data_waits_and_stacks(world, team):
    team.reporter = lambda: [f"is number {team.rank}"]
    meet(world)

    def all_are_waiting():
        return all(report.waits for report in team.roll_call(range(1, team.size), 30).values())

    if team.rank == 0:
        assert wait_until(all_are_waiting, 30)
        reports, text = team.roll_call(timeout=30), diagnosis.diagnose(timeout=30)
    team.barrier("the meeting")
    if team.rank == 0:
        assert [r.data for r in reports.values()] == [[f"is number {r}"] for r in range(team.size)]
        assert [wait.operation for wait in reports[1].waits] == ["the meeting"]
        assert 'team.barrier("the meeting")' in reports[1].stacks["MainThread"]
        assert "rank 1 waits for rank 0 in the meeting (test, collective 1) for " in text
        assert "called from test_a_roll_call_brings" in text
        assert "rank 1 is number 1\n" in text


@pytest.mark.parametrize("reporter", [lambda: 1 / 0, threading.Lock])
def test_a_broken_reporter_does_not_stop_the_answers(world, team, reporter):
    team.reporter = reporter
    meet(world)
    if team.rank == 0:
        assert "could not report" in team.roll_call([1], 30)[1].data[0]
    meet(world)


@pytest.mark.slow
def test_a_caught_interrupt_anywhere_in_diagnose_leaves_everything_working(world, team):
    def scenario(run):
        outcome = run(lambda: diagnosis.diagnose(30))
        assert outcome.error is outcome.injected
        assert not team.monitor._answers, "a roll call is still out"
        assert list(team.roll_call([1], 30)) == [1]

    if team.rank == 0:
        assert injection.everywhere(scenario, injection.SIGNAL, visits=1) > 100
    meet(world)


@pytest.mark.slow
def test_a_caught_interrupt_anywhere_in_a_teams_life_leaves_the_other_teams_working(world, team):
    def life():
        alone = open_subteam(team, [0], "alone")
        try:
            assert alone.allgather("mine", "x") == ["mine"]
        finally:
            alone.close()

    def scenario(run):
        outcome = run(life)
        assert outcome.error is outcome.injected
        for each in list(registry.teams.values()):
            if each.purpose == "alone":
                each.close()
        assert list(registry.teams) == before and not registry.waits

    before = list(registry.teams)
    if team.rank == 0:
        assert injection.everywhere(scenario, injection.SIGNAL, visits=1) > 100
    assert team.allgather(team.rank, "x") == list(range(team.size))


def test_an_interrupted_collective_leaves_nothing_for_later_teams(world, team):
    def interrupt():
        assert wait_until(lambda: registry.waits, 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    failed = open_team("test", timeout=60)
    if team.rank == 0:
        previous = signal.signal(signal.SIGUSR2, signal.default_int_handler)
        thread = threading.Thread(target=interrupt)
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            failed.barrier("x")
        thread.join()
        signal.signal(signal.SIGUSR2, previous)
        assert not registry.waits and len(team.roll_call(timeout=30)) == team.size
    meet(world)
    failed.close()
    for _ in range(100):
        open_subteam(team, [team.rank], "one more").close()
    assert failed.comm != library.start().COMM_NULL


def test_a_report_keeps_no_variables_alive(team):
    def ask():
        local = threading.Event()
        team.roll_call([team.rank])
        return weakref.ref(local)

    gc.disable()
    try:
        assert ask()() is None
    finally:
        gc.enable()


def test_the_users_messages_are_left_alone(world):
    mpi, status, into = library.start(), library.start().Status(), bytearray(1000)
    anything = world.Irecv(into, mpi.ANY_SOURCE, mpi.ANY_TAG)
    team = open_team("test")
    theirs = team.comm.Irecv(bytearray(1000), mpi.ANY_SOURCE, mpi.ANY_TAG)
    open_subteam(team, range(team.size), "part").close()
    if team.rank < 2:
        open_team("pair", ranks=[1, 0]).close()
    team.roll_call()
    team.barrier("x")
    theirs.Cancel()
    theirs.Wait(status)
    assert status.Is_cancelled()
    team.close()
    world.Send(b"mine", (world.rank + 1) % world.size, 7)
    anything.Wait(status)
    assert (status.tag, into[:4]) == (7, b"mine")


def test_a_team_of_some_ranks_involves_only_those(world):
    half = world.Split(world.rank % 2, -world.rank)
    if world.rank % 2:
        team = open_team("odd", half, timeout=60)
        assert team.allgather(world.rank, "x") == list(range(1, world.size, 2))[::-1]
        assert list(team.job_ranks) == list(range(1, world.size, 2))[::-1]
        team.close()
    meet(world)
    half.Free()


def test_a_null_communicator_is_refused():
    with pytest.raises(ValueError, match="COMM_NULL"):
        open_team("test", library.start().Intracomm())


@pytest.mark.slow
def test_many_subteams_leave_nothing_behind(world, team):
    def make(count):
        for _ in range(count):
            open_subteam(team, [0, 1], "pair").close()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    if team.rank < 2:
        tracemalloc.start()
        try:
            before = make(1000)  # until the bounded tables of closed teams have their last size
            growth = make(2100) - before  # more than MPICH has communicators
        finally:
            tracemalloc.stop()
        assert growth < 2100 * 16
    meet(world)


@contextlib.contextmanager
def interrupted_while_waiting():
    def interrupt():
        assert wait_until(lambda: registry.waits, 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    previous = signal.signal(signal.SIGUSR2, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        yield
    thread.join()
    signal.signal(signal.SIGUSR2, previous)


@pytest.mark.parametrize(("quitter", "times"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("way", ["all", "subteam", "first meeting", "first meeting of some"])
def test_late_ranks_learn_that_one_was_interrupted_and_the_next_team_works(
    world, team, become_strangers, way, quitter, times
):
    side = world.Dup()

    def use():
        if way == "subteam":
            opened = open_subteam(team, range(team.size), "it")
        else:
            ranks = range(world.size)[::-1] if way.endswith("some") else None
            opened = open_team("it", timeout=60, ranks=ranks)
        try:
            return sorted(opened.allgather(world.rank, "its first use"))
        finally:
            opened.close()

    if way.startswith("first"):
        become_strangers()
    for _ in range(times if world.rank == quitter else 0):
        with interrupted_while_waiting():
            use()
    meet(side)
    for _ in range(times if world.rank != quitter else 0):
        with pytest.raises(MpirpcError, match=f"rank {quitter} was interrupted .* start of it"):
            use()
    assert use() == list(range(world.size))
    side.Free()


@pytest.mark.parametrize(("quitter", "times"), [(0, 1), (1, 2)])
@pytest.mark.parametrize("way", ["all", "some", "first meeting", "first meeting of some"])
def test_ranks_that_never_came_can_join_a_retry(world, team, become_strangers, way, quitter, times):
    side, ranks = world.Dup(), range(world.size)[::-1] if way.endswith("some") else None
    if way.startswith("first"):
        become_strangers()
    for _ in range(times if world.rank == quitter else 0):
        with pytest.raises(DeadlineError):
            open_team("it", timeout=0.05, ranks=ranks, may_retry=True)
    meet(side)
    for may_retry in (True, False):
        opened = open_team("it", timeout=60, ranks=ranks, may_retry=may_retry)
        assert sorted(opened.allgather(world.rank, "x")) == list(range(world.size))
        opened.close()
    side.Free()


def test_a_rank_that_gave_up_for_good_or_does_something_else_is_not_followed(world, monkeypatch):
    monkeypatch.setattr(opening, "_SECONDS_TO_COME_BACK", 0.2)
    with contextlib.closing(open_team("test", timeout=60)) as team:
        if world.rank == 0:
            with pytest.raises(DeadlineError, match="never entered"):
                open_team("it", timeout=0.05, may_retry=True)
        team.barrier("x")
        if world.rank != 0:
            with pytest.raises(DeadlineError, match="rank 0 timed out while it waited"):
                open_team("it", timeout=60, may_retry=True)
        open_team("another", timeout=60).close()


def test_strangers_meet_while_another_thread_polls(world):
    """Open MPI's Create_from_group loses a message within a few such rounds."""
    side, is_over = world.Dup(), threading.Event()

    def poll():
        while not is_over.is_set():
            side.Iprobe()
            os.sched_yield()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        for _ in range(20):
            made = create.create_subset(world, range(world.size)[::-1], None)
            assert (made.rank, made.size) == (world.size - 1 - world.rank, world.size)
            made.Free()
    finally:
        is_over.set()
        thread.join()
    side.Free()


def test_open_mpi_has_the_function_that_hides_a_subsets_messages():
    assert (subsets.open_mpi_create_group() is not None) == library.describe().is_open_mpi


def test_a_rank_that_gives_up_as_the_leader_says_go_leaves_nobody_inside_mpi(
    world, team, monkeypatch
):
    def wait_for(self, done, *args, **options):
        usual(self, done, *args, **options)
        if isinstance(done, opening.GoSignal):
            raise KeyboardInterrupt

    usual = Team.wait_for
    if world.rank == 1:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Team, "wait_for", wait_for)
            open_subteam(team, range(team.size), "it")
    else:
        with (
            pytest.raises(MpirpcError, match="rank 1 was interrupted"),
            contextlib.closing(open_subteam(team, range(team.size), "it")) as opened,
        ):
            opened.barrier("x")
    open_subteam(team, range(team.size), "next").close()


def test_late_ranks_learn_that_one_has_timed_out(world, team):
    if world.rank == 0:
        with pytest.raises(DeadlineError, match="never entered"):
            open_team("it", timeout=0.05)
    team.barrier("x")
    if world.rank != 0:
        with (
            pytest.raises(DeadlineError, match="rank 0 timed out while it waited"),
            contextlib.closing(open_team("it", timeout=60)) as opened,
        ):
            opened.barrier("x")
    team.barrier("x")
    open_team("next", timeout=60).close()


@pytest.mark.parametrize("of_some", [False, True])
def test_running_out_of_communicators_is_an_error_with_the_cure(world, team, of_some):
    mpi, hoard = library.start(), []
    if library.describe().vendor != "MPICH":
        pytest.skip("only MPICH has so few")

    def open_one():
        return open_subteam(team, range(team.size), "it") if of_some else open_team("it")

    with pytest.raises(mpi.Exception):
        while True:
            hoard.append(mpi.COMM_SELF.Dup())
    with pytest.raises(LimitError, match=r"communicator for it, .* none left.*destroy_process"):
        open_one()
    for comm in hoard:
        comm.Free()
    with contextlib.closing(open_one()) as opened:
        assert opened.allgather(opened.rank, "x") == list(range(team.size))
