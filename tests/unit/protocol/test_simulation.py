import runpy

from tests.support.launch import ROOT


def test_the_simulation_counts_messages_that_grow_with_the_job_and_no_faster():
    simulation = runpy.run_path(str(ROOT / "benchmarks" / "simulate_protocol.py"))
    for name, scenario in simulation["SCENARIOS"].items():
        small, large = simulation["Network"](), simulation["Network"]()
        scenario(100, small)
        scenario(1000, large)
        assert 0 < large.received.total() <= 11 * small.received.total(), name


def test_no_rank_of_a_large_collective_gets_more_than_a_few_dozen_messages():
    simulation = runpy.run_path(str(ROOT / "benchmarks" / "simulate_collectives.py"))
    assert simulation["row"]("all_reduce", 512)[2:6] == ["6", f"{42 * 512:,}", "42", "1,022"]
