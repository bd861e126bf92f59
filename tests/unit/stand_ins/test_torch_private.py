"""These fail when torch changes a private name that stand-ins use."""

import torch

from mpirpc._stand_ins import _torch_private
from mpirpc._stand_ins.owner import Form
from mpirpc.nn import RemoteTensor

aten = torch.ops.aten


def test_a_schema_says_what_an_operator_writes_and_returns():
    signature_of = _torch_private.signature_of
    assert signature_of(aten.add_.Tensor) == ([(0, "self")], 1, True, False, False)
    assert signature_of(aten.add.out) == ([(3, "out")], 1, True, False, False)
    assert signature_of(aten.split.Tensor) == ([], 1, False, True, False)
    assert signature_of(aten._foreach_mul_.Scalar) == ([(0, "self")], 0, True, False, True)


def test_a_wrapper_has_a_form_that_can_change_and_can_count_as_a_parameter():
    tensor = RemoteTensor._of(None, Form((2, 3), (1, 2), 4, torch.half))
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((2, 3), (1, 2), 4)
    tensor._take_form(Form((5,), (1,), 0, torch.double))
    assert (tensor.shape, tensor.dtype) == ((5,), torch.double)
    assert not isinstance(tensor, torch.nn.Parameter)
    _torch_private.mark_as_parameter(tensor)
    assert isinstance(tensor, torch.nn.Parameter)


def test_hooks_are_counted():
    tensor = torch.ones(1, requires_grad=True)
    assert _torch_private.count_hooks(tensor) == 0
    tensor.register_hook(print), tensor.register_post_accumulate_grad_hook(print)
    assert _torch_private.count_hooks(tensor) == 2


def test_clipping_takes_lists_of_stand_ins_whole():
    tensor = RemoteTensor._of(None, Form((1,), (1,), 0, torch.float))
    assert torch.utils._foreach_utils._has_foreach_support([tensor], tensor.device)
