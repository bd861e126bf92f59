"""These fail when torch changes a private name that `checkpoint` uses."""

import pickletools
import zipfile

import torch

from mpirpc.checkpoint._torch_private import tensor_builders


def test_every_function_that_rebuilds_a_dense_tensor_is_known(tmp_path):
    tagged, tagged_parameter = torch.ones(1), torch.nn.Parameter(torch.ones(1))
    tagged.tag = tagged_parameter.tag = "attribute"
    new_dtype = torch.zeros(1, dtype=torch.uint16)
    tensors = [
        torch.ones(1),
        new_dtype,
        torch.nn.Parameter(torch.ones(1)),
        tagged,
        tagged_parameter,
    ]
    torch.save(tensors, tmp_path / "all.pt")
    with zipfile.ZipFile(tmp_path / "all.pt") as archive:
        operations = pickletools.genops(archive.read("all/data.pkl"))
    names = {name.replace(" ", ".") for code, name, _ in operations if code.name == "GLOBAL"}
    assert {name for name in names if "rebuild" in name} == set(tensor_builders(print, print))
