"""Fine-tuning and saving a model with its blocks on workers, against the same in one process."""

import os

import peft
import pytest
import torch
import transformers as hf

import mpirpc
from mpirpc.huggingface import _block
from mpirpc.nn import RemoteTensor
from tests.support.models import assert_same_state, driver
from tests.support.tiny_models import BATCH, MODELS, TOKENS, assert_same_results, both, places

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("rpc")]

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(96).view(16, 6) % 47 + 3]


@pytest.fixture
def fetches(monkeypatch):
    """For each state that a block has fetched: how many of its matrices have values."""
    counts, fetch = [], _block.RemoteBlock._fetch_state

    def counted(self):
        state = fetch(self)
        counts.append(sum(it.dim() > 1 and not it.is_meta for it in state[0].values()))
        return state

    monkeypatch.setattr(_block.RemoteBlock, "_fetch_state", counted)
    return counts


def train(model, folder, resume=None, **options):
    arguments = hf.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        max_grad_norm=0.5,
        disable_tqdm=True,
        **options,
    )
    hf.Trainer(model, arguments, train_dataset=DATA).train(resume_from_checkpoint=resume)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "qwen3_moe", "t5"])
@driver
def test_trainer_trains_and_resumes(name, tmp_path, fetches):
    local, spread = both(name, tmp_path)
    _, resumed = both(name, tmp_path)
    train(local, tmp_path / "local")
    train(spread, tmp_path / "spread", gradient_checkpointing=True)
    assert_same_state(spread, local)
    fetches.clear()
    train(resumed, tmp_path / "resumed", str(tmp_path / "spread/checkpoint-2"))
    assert len(fetches) == 4  # for the one save, and none to resume
    assert_same_state(resumed, local)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", MODELS)
@driver
def test_gradients_with_dropout_and_gradient_checkpointing(name, reentrant, tmp_path):
    def gradients(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        options = {"output_router_logits": not reentrant} if name == "qwen3_moe" else {}
        model(**BATCH, labels=TOKENS, **options).loss.backward()
        return {name: it.grad for name, it in model.named_parameters()}, torch.rand(1)

    assert_same_results(models := both(name, tmp_path), gradients)
    block = next(each for each in models[1].modules() if type(each) is _block.RemoteBlock)
    assert mpirpc.rpc_sync(block.on, is_checkpointed, (block.get_module_rref(),))


def is_checkpointed(block):
    return block.local_value().gradient_checkpointing


@pytest.mark.parametrize("name", MODELS)
@driver
def test_plain_from_pretrained_loads_what_was_saved(name, tmp_path):
    local, spread = both(name, tmp_path)
    local.save_pretrained(folder := tmp_path / "out")  # which must not be read in its place
    with torch.no_grad():
        for parameter in (*local.parameters(), *spread.parameters()):
            parameter += 1
    for size in ("1KB", "1GB"):
        spread.save_pretrained(folder, max_shard_size=size)
        again, report = MODELS[name][0].from_pretrained(folder, output_loading_info=True)
        assert_same_state(again, local)
        assert not any(report.values())
    assert sum(file.endswith(".safetensors") for file in os.listdir(folder)) == 5


@driver
def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    local, spread = both("llama", tmp_path)
    spread.save_pretrained(folder := tmp_path / "out")
    names = os.listdir(folder)
    spread.lm_head.weight.data += 1
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(_block.RemoteBlock, "_fetch_state", lambda self: 1 / 0)
        spread.save_pretrained(folder)
    assert sorted(os.listdir(folder)) == sorted(names)
    assert_same_state(hf.AutoModelForCausalLM.from_pretrained(folder), local)


def with_lora(model):
    torch.manual_seed(3)
    config = peft.LoraConfig(
        r=2, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@driver
def test_lora_trains_resumes_saves_and_merges(name, tmp_path, fetches):
    local, spread = models = [*map(with_lora, both(name, tmp_path))]
    resumed = with_lora(both(name, tmp_path)[1])
    train(local, tmp_path / "local")
    train(spread, tmp_path / "spread", gradient_checkpointing=True)
    train(resumed, tmp_path / "resumed", str(tmp_path / "spread/checkpoint-2"))
    assert set(fetches) == {14 if name == "llama" else 8}  # the adapters' matrices alone
    assert {type(it) for it in spread.parameters() if it.requires_grad} == {RemoteTensor}
    loaded = [
        peft.PeftModel.from_pretrained(it, tmp_path / "spread/checkpoint-4")
        for it in both(name, tmp_path)
    ]
    for model in (spread, resumed, *loaded):
        assert_same_state(model, local)

    def results(model):
        found = [model.eval()(**BATCH).logits]
        with model.disable_adapter():
            found.append(model(**BATCH).logits)
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        return found, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(**BATCH).logits

    assert_same_results(models, results)


@driver
def test_an_adapter_that_transformers_adds_is_saved_alone(tmp_path):
    local, spread = both("llama", tmp_path)
    spread.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    spread.save_pretrained(tmp_path / "adapter")
    local = peft.PeftModel.from_pretrained(local, tmp_path / "adapter")
    assert_same_results((local, spread), lambda model: model(**BATCH).logits)
    with pytest.raises(ValueError, match="holds an adapter"):
        mpirpc.huggingface.from_pretrained(hf.AutoModelForCausalLM, tmp_path / "adapter", places())
