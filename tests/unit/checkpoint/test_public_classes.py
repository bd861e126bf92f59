import typing

import pytest

from mpirpc import checkpoint


@pytest.mark.parametrize(
    "cls",
    [checkpoint.LoadReport, checkpoint.MetadataIndex, checkpoint.PerRank, checkpoint.SaveFuture],
)
def test_type_hints_resolve_although_a_class_names_its_public_module(cls):
    assert cls.__module__ == "mpirpc.checkpoint"
    assert typing.get_type_hints(cls).keys() >= cls.__annotations__.keys()
