"""The values with which Open MPI turns ULFM on."""

import pytest

from mpirpc._process import ending


@pytest.mark.parametrize(
    ("words", "is_on"),
    [("1 2 -1 true t yes y enabled TRUE", True), ("0 00 false f no n disabled", False)],
)
def test_the_variable_is_read_as_open_mpi_reads_it(words, is_on, monkeypatch):
    for word in words.split():
        monkeypatch.setenv("OMPI_MCA_mpi_ft_enable", word)
        assert ending.tolerates_faults() == is_on, word
