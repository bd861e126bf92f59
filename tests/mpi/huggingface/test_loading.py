"""Where `from_pretrained` puts a model's blocks, and what it says when it cannot."""

import errno
import gc
import os

import pytest
import torch
import transformers as hf

import mpirpc
from mpirpc.huggingface import _loading, from_pretrained
from mpirpc.nn import RemoteModule
from tests.support.models import assert_same_state, driver
from tests.support.tiny_models import BATCH, assert_same_results, both, saved

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

LM = hf.AutoModelForCausalLM


def owners_in(model):
    modules = model.named_modules()
    return {name: it.module_rref.owner().id for name, it in modules if isinstance(it, RemoteModule)}


@pytest.mark.parametrize(
    ("devices", "owners"),
    [
        (["rank:1", "rank:0"], [1, 1, 0, 0]),
        (["rank:1", "rank:0", "rank:1", "rank:0"], [1, 0, 1, 0]),
        ({"model.layers.2": "rank:0", "model": "rank:1", "lm_head": "rank:0"}, [1, 1, 0, 1, 0]),
    ],
)
@driver
def test_blocks_go_where_they_are_told(devices, owners, tmp_path):
    models = both("llama", tmp_path, devices=devices)
    assert [*owners_in(models[1]).values()] == owners
    assert_same_results(models, lambda model: model.generate(**BATCH, max_new_tokens=3))


@driver
def test_a_new_head_a_dtype_and_settings_are_as_in_one_process(tmp_path):
    options = {"num_labels": 3, "dtype": torch.bfloat16, "num_hidden_layers": 5}
    models = both("bert", tmp_path, hf.AutoModelForSequenceClassification, **options)
    assert_same_state(*models)
    assert_same_results(models, lambda model: model(**BATCH).logits)


@driver
def test_a_head_of_another_size_is_made_anew_if_that_is_asked_for(tmp_path):
    models = both("llama", tmp_path, vocab_size=60, ignore_mismatched_sizes=True)
    assert_same_state(*models)
    _, report = from_pretrained(
        hf.AutoModel, tmp_path / "llama", ["rank:1"], output_loading_info=True
    )
    assert report["unexpected_keys"] == {"lm_head.weight"}


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ("rank:1/cpu", {}, "must be a list of places"),
        (["nobody/cpu"], {}, "there is no place 'nobody/cpu'"),
        (["rank:99"], {}, "there is no place 'rank:99'"),
        (["rank:1/cuda:77"], {}, r"there is no place \w+/cuda:77 \(rank 1\)"),
        ({"nothing": "rank:1"}, {}, r"'nothing' on \w+/cpu \(rank 1\): the model has no such"),
        (
            {"transformer.h.0.attn": "rank:1"},
            {},
            "part of 'transformer.h.0', which cannot be split",
        ),
        ({"lm_head": "rank:1"}, {}, "shares a weight with 'transformer.wte.weight'"),
        (["rank:1"], {"device_map": "auto"}, "cannot take device_map="),
    ],
)
@driver
def test_bad_places_are_named(devices, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_pretrained(LM, saved("gpt2", tmp_path), devices, **options)


class Unsplittable(hf.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self._no_split_modules = self.transformer._no_split_modules = None


@driver
def test_a_model_that_names_no_blocks_needs_a_dict(tmp_path):
    with pytest.raises(ValueError, match=r"\(rank 1\): its _no_split_modules names no block"):
        from_pretrained(Unsplittable, saved("gpt2", tmp_path), ["rank:1"])
    models = both("gpt2", tmp_path, Unsplittable, {"transformer.h.1": "rank:1"})
    assert_same_results(models, lambda model: model.generate(**BATCH, max_new_tokens=3))


_patches = pytest.MonkeyPatch()


def no_room(size):
    raise MemoryError("it is full")


def damaged(*args):
    raise OSError(errno.EIO, "the disk is gone")


FAULTS = {
    "memory": (_loading, "check_room", no_room, MemoryError, r"does not fit on \w+/cpu \(rank 1\)"),
    "folder": (
        os.path,
        "lexists",
        lambda _: False,
        mpirpc.CheckpointError,
        r"1\), on .* cannot see",
    ),
    "read": (os, "preadv", damaged, mpirpc.CheckpointError, "worker1.*the disk is gone"),
}


def set_fault(name):
    _patches.setattr(*FAULTS[name][:3]) if name else _patches.undo()


def weights_here():
    gc.collect()
    blocks = [it for it in gc.get_objects() if type(it).__name__ == "GPT2Block"]
    return sum(
        not it.is_meta
        for block in blocks
        for it in block.parameters()
        if type(it) is torch.nn.Parameter
    )


@pytest.mark.parametrize("fault", FAULTS)
@driver
def test_an_owner_that_fails_is_named_and_nothing_stays(fault, tmp_path):
    path = saved("gpt2", tmp_path)
    before = [mpirpc.rpc_sync(rank, weights_here) for rank in (0, 1)]
    mpirpc.rpc_sync(1, set_fault, (fault,))
    try:
        with pytest.raises(FAULTS[fault][3], match=FAULTS[fault][4]) as kept:
            from_pretrained(LM, path, ["rank:0", "rank:1"])
    finally:
        mpirpc.rpc_sync(1, set_fault, (None,))
    assert kept.tb and all(mpirpc.rpc_sync(rank, weights_here) <= before[rank] for rank in (0, 1))


class Hooked(hf.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        self.seen = seen = []
        for layer in (self.transformer.h[0], self.transformer.h[1].mlp):
            layer.register_forward_hook(lambda _, args, output: seen.append(output))
        torch.nn.utils.parametrizations.weight_norm(self.transformer.h[2].ln_1)


@driver
def test_a_models_own_hooks_run_here_and_a_parametrized_block_stays(tmp_path):
    _, spread = models = both("gpt2", tmp_path, Hooked)
    assert len(assert_same_results(models, lambda model: (model(**BATCH), model.seen)[1])) == 2
    assert [name[-1] for name in owners_in(spread)] == ["0", "1", "3"]
