"""A model with its blocks on workers computes what the same model does in one process."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as hf

import mpirpc
from mpirpc.nn import RemoteModule, RemoteTensor
from tests.support.agents import until
from tests.support.models import driver
from tests.support.tiny_models import BATCH, MODELS, TOKENS, assert_same_results, both

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

WAYS = [
    {},
    {"do_sample": True},
    {"num_beams": 3, "num_return_sequences": 2},
    {"use_cache": False},
    {"cache_implementation": "static"},
]


@pytest.mark.parametrize("name", MODELS)
@driver
def test_logits_and_tokens(name, tmp_path):
    local, spread = models = both(name, tmp_path)
    assert type(spread) is type(local) and not spread.training
    assert sum(isinstance(each, RemoteModule) for each in spread.modules()) == 4
    assert [*dict(spread.named_parameters())] == [*dict(local.named_parameters())]
    assert_same_results(models, lambda model: model(**BATCH, labels=TOKENS).logits)
    for way in WAYS if local.can_generate() else ():
        options = {"max_new_tokens": 6, "min_new_tokens": 6, **way}
        assert_same_results(models, lambda model, o=options: model.generate(**BATCH, **o))


@pytest.mark.parametrize("name", MODELS)
@driver
def test_hidden_states_and_attentions(name, tmp_path):
    def outputs(model):
        model.set_attn_implementation("eager")  # which changes the config that the blocks read
        result = model(**BATCH, labels=TOKENS, output_hidden_states=True, output_attentions=True)
        return {key: it for key, it in result.items() if key.endswith(("states", "attentions"))}

    found = assert_same_results(both(name, tmp_path), outputs)
    assert sum(len(each) >= 2 for each in found.values()) >= 2


@driver
def test_a_cache_can_be_copied_cropped_and_used_by_another_model(tmp_path):
    local, spread = models = both("llama", tmp_path)

    @torch.no_grad()
    def continued(model):
        model(TOKENS, past_key_values=(cache := hf.DynamicCache()))
        kept = copy.deepcopy(cache)
        cache.crop(-2)
        cache.batch_select_indices(torch.tensor([1, 1]))
        assert (type(cache.layers[0].keys) is RemoteTensor) == (model is spread)
        logits = [model(TOKENS, past_key_values=it).logits for it in (cache, kept, cache)]
        return logits, local(TOKENS, past_key_values=kept).logits, cache.layers[3].values + 0

    assert_same_results(models, continued)


@driver
def test_gradients_pass_through_a_cache(tmp_path):
    def gradients(model):
        model(TOKENS, past_key_values=(cache := hf.DynamicCache()))
        model(TOKENS, past_key_values=cache, labels=TOKENS).loss.backward()
        return {name: it.grad for name, it in model.named_parameters()}

    assert_same_results(both("llama", tmp_path), gradients)


def traffic():
    return sum(mpirpc.stats()[name] for name in ("bytes_sent", "bytes_received"))


@pytest.mark.parametrize("beams", [1, 2])
@driver
def test_the_bytes_for_a_token_do_not_grow_with_the_length(beams, tmp_path):
    _, model = both("llama", tmp_path)
    marks = []

    def mark(tokens, scores):
        marks.append(traffic())
        return scores

    options = {"max_new_tokens": 60, "min_new_tokens": 60, "num_beams": beams}
    model.generate(TOKENS[1:], logits_processor=[mark], **options)
    assert marks[-1] - marks[-11] < 1.1 * (marks[15] - marks[5])


_watched = {}


def watch(name, rref):
    _watched[name] = weakref.ref(rref.local_value())


def still_there():
    return {name for name, reference in _watched.items() if reference() is not None}


@driver
def test_a_cache_and_a_model_leave_their_owners_when_they_are_dropped(tmp_path):
    _, model = both("llama", tmp_path)
    result = model.generate(**BATCH, max_new_tokens=4, return_dict_in_generate=True)
    keys = result.past_key_values.layers[0].keys
    mpirpc.rpc_sync(1, watch, ("cache", keys.__remote_parameter__()))
    mpirpc.rpc_sync(1, watch, ("block", model.model.layers[0].get_module_rref()))
    assert mpirpc.rpc_sync(1, still_there) == {"cache", "block"}
    del result, keys
    until(lambda: mpirpc.rpc_sync(1, still_there) == {"block"})
    del model
    gc.collect()
    until(lambda: not mpirpc.rpc_sync(1, still_there))


def generated_by(model):
    return model.generate(**BATCH, max_new_tokens=4)


@driver
def test_another_worker_can_use_the_model(tmp_path):
    local, spread = both("llama", tmp_path)
    assert torch.equal(mpirpc.rpc_sync(1, generated_by, (spread,)), generated_by(local))
