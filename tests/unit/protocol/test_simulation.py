import runpy

from tests.support.launch import ROOT


def test_the_simulation_counts_messages_that_grow_with_the_job_and_no_faster():
    simulation = runpy.run_path(str(ROOT / "benchmarks" / "simulate_protocol.py"))
    for name, scenario in simulation["SCENARIOS"].items():
        small, large = simulation["Network"](), simulation["Network"]()
        scenario(100, small)
        scenario(1000, large)
        assert 0 < large.received.total() <= 11 * small.received.total(), name
