"""Starts Ray for a benchmark: on the loopback, and contacting no other address."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def local_ray(num_cpus: int) -> Iterator[Any]:
    """Give the module `ray`, started. Every benchmark must start it through this.

    Without the bootstrap file Ray asks which cloud it is in, and without a count of TPUs it asks
    Google's metadata server for them. The two variables turn off its usage reports, and its search
    for this host's outside address.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: benchmark\n")
        os.environ.update(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        import ray

        ray.init(
            "local",
            num_cpus=num_cpus,
            resources={"TPU": 0},
            include_dashboard=False,
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()
