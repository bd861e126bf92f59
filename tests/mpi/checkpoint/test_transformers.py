"""Hugging Face's folders load under FSDP2, and into a model whose blocks are on other workers."""

import pytest
import torch
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mpirpc import checkpoint
from mpirpc.nn import RemoteModule
from tests.support.models import driver

pytestmark = [pytest.mark.mpi, pytest.mark.slow]


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 5}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, **heads))


def block(number):
    return mixtral().model.layers[number]


def test_a_meta_model_under_fsdp2_gets_fused_experts_and_its_buffers(world, process_group, path):
    if not world.rank:  # with a process group, only rank 0 would write anyway
        mixtral().save_pretrained(path)
    world.barrier()
    with torch.device("meta"):
        model = mixtral()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=init_device_mesh("cpu", (world.size,)))
    checkpoint.load(model.to_empty(device="cpu"), path)
    tokens = torch.arange(12)[None]
    expected = hf.MixtralForCausalLM.from_pretrained(path)(tokens).logits
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, expected)


@pytest.mark.usefixtures("rpc")
@driver
def test_the_owners_of_remote_blocks_convert_their_own_weights(path):
    (saved := mixtral()).save_pretrained(path)
    model = mixtral()
    for number in range(2):
        model.model.layers[number] = RemoteModule(f"rank:{number}", block, (number,))
    checkpoint.load(model, path, collective=False)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
