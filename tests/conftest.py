import os
import tempfile

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # ranks outnumber cores

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder_for_launchers():
    """A killed Open MPI launcher leaves `ompi.PID` behind, which stops the next with that id."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PRTE_MCA_prte_tmpdir_base", folder)
        yield
