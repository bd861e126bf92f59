"""A folder gives the weights that `from_pretrained` or PEFT would take from it.

`scripts/check_architectures.py` does the same for every architecture.
"""

import os

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

from mpirpc._memory import uninitialized
from mpirpc.checkpoint import CheckpointError, CheckpointWarning, StateMismatchError
from mpirpc.checkpoint._format import safetensors
from mpirpc.sharding import ChunkShardingSpec
from tests.support.cuts import assert_holds, cpus, cut
from tests.support.ranks import assert_same, load, on_ranks, save

pytestmark = pytest.mark.filterwarnings("error::mpirpc.checkpoint.CheckpointWarning")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT = {**SIZES, "vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
TOKENS = torch.arange(12)[None]
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=12)),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**TEXT, num_experts=11, moe_intermediate_size=8)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**TEXT, image_size=32)),
    "bert": lambda: hf.BertForPreTraining(hf.BertConfig(**TEXT)),
}


def everything_in(model):
    return {**dict(model.named_buffers()), **model.state_dict()}


def from_meta(build):
    with torch.device("meta"):
        model = build()
    return model.to_empty(device="cpu")


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_saved_folder_loads_into_a_plain_a_meta_and_a_wrapped_model(path, build):
    (saved := build()).save_pretrained(path, max_shard_size="20KB")
    plain, emptied, wrapped = build(), from_meta(build), build()
    for state in (plain, emptied, torch.compile(nn.DataParallel(wrapped))):
        load(state, path)
    for model in (plain, emptied, wrapped):
        assert_same(everything_in(model), everything_in(saved))


@pytest.mark.parametrize("was_seen", [True, False])
def test_our_own_checkpoint_also_gives_a_meta_model_its_buffers(path, was_seen):
    save(saved := MODELS["neox"](), path)
    model = from_meta(MODELS["neox"])
    for module in () if was_seen else model.modules():  # as if mpirpc had been imported later
        vars(module).pop(uninitialized._NOTE, None)
    load(model, path)
    assert_same(model(TOKENS).logits, saved(TOKENS).logits)


def test_buffers_that_the_program_has_set_stay(path):
    save(MODELS["neox"](), path)
    for model in (MODELS["neox"](), from_meta(MODELS["neox"])):
        rotary = model.gpt_neox.rotary_emb
        rotary.inv_freq = torch.full_like(rotary.inv_freq, 0.5)
        load(model, path)
        assert rotary.inv_freq.eq(0.5).all()


def test_a_rank_reads_only_its_own_experts(path, monkeypatch):
    (saved := MODELS["mixtral"]()).save_pretrained(path)
    model, key = MODELS["mixtral"](), "model.layers.0.mlp.experts.gate_up_proj"
    whole, names, read = saved.state_dict()[key], [], safetensors.DataFile.read
    spec = ChunkShardingSpec(0, cpus(range(4)))
    shard = on_ranks(4, lambda _: cut(torch.zeros_like(whole), spec))[3]
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update({key: shard}))
    monkeypatch.setattr(model, "load_state_dict", lambda state: None)
    monkeypatch.setattr(
        safetensors.DataFile, "read", lambda file, *args: names.append(args[0]) or read(file, *args)
    )
    load(model, path)
    assert_holds(shard, whole)
    experts = {name.split(".")[5] for name in names if ".0.block" in name and ".w1." in name}
    assert experts == {"9", "10", "11"}


def test_a_missing_expert_is_refused(path):
    MODELS["mixtral"]().save_pretrained(path)
    tensors = load_file(path / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if "s.3.w1" not in k}, path / "model.safetensors")
    with pytest.raises(StateMismatchError, match="cannot make .*gate_up_proj"):
        load(MODELS["mixtral"](), path)


def test_old_names_old_buffers_and_another_head_load_as_in_transformers(path):
    (saved := MODELS["bert"]()).config.save_pretrained(path)
    old = {k.replace("Norm.weight", "Norm.gamma"): v.clone() for k, v in saved.state_dict().items()}
    old["bert.embeddings.position_ids"] = torch.arange(512)[None]
    save_file(old, path / "model.safetensors", {"format": "pt"})
    for cls, left_out in [(hf.BertModel, "cls.predictions"), (hf.BertForMaskedLM, "bert.pooler")]:
        with pytest.warns(CheckpointWarning, match=f"no layer for .*'{left_out}"):
            load(model := cls(saved.config), path)
        assert_same(model.state_dict(), cls.from_pretrained(path).state_dict())
    saved.bert.save_pretrained(path)
    with pytest.raises(StateMismatchError, match="'cls.predictions.bias' is missing"):
        load(MODELS["bert"](), path)
    with pytest.raises(StateMismatchError, match="'encoder.layer.1.output.dense.bias' is unexp"):
        load(hf.BertModel(hf.BertConfig(**{**TEXT, "num_hidden_layers": 1})), path)


def test_a_file_in_the_models_own_layout_is_not_converted(tmp_path):
    torch.save((saved := MODELS["mixtral"]()).state_dict(), tmp_path / "weights.pt")
    load(model := MODELS["mixtral"](), tmp_path / "weights.pt")
    assert_same(model.state_dict(), saved.state_dict())


def test_a_side_file_does_not_hide_the_weights(path):
    (saved := MODELS["llama"]()).config.save_pretrained(path)
    torch.save(saved.state_dict(), path / "pytorch_model.bin")
    save_file({"v_head.weight": torch.ones(1)}, path / "value_head.safetensors")
    load(model := MODELS["llama"](), path)
    assert_same(model.state_dict(), saved.state_dict())


def with_lora(seed, name="default", **options):
    torch.manual_seed(0)
    base = MODELS["neox"]()
    torch.manual_seed(seed)
    options = {"target_modules": ["dense"], "modules_to_save": ["final_layer_norm"], **options}
    model = peft.get_peft_model(base, peft.LoraConfig(**options), name)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("safe", [True, False])
def test_an_adapters_folder_loads_into_its_model_under_any_name(path, safe, options):
    (saved := with_lora(1, **options)).save_pretrained(path, safe_serialization=safe)
    for name in ("default", "other"):
        load(torch.compile(model := with_lora(2, name, **options)), path)
        assert_same(model(TOKENS).logits, saved(TOKENS).logits)


def test_an_adapter_that_would_not_compute_as_it_was_trained_is_refused(path):
    with_lora(1).save_pretrained(path)
    with pytest.raises(StateMismatchError, match="lora_alpha=8, and the model's adapter has 32"):
        load(with_lora(2, lora_alpha=32), path)
    with pytest.raises(StateMismatchError, match="query_key_value.lora_A.default.weight' is miss"):
        load(with_lora(2, target_modules=["dense", "query_key_value"]), path)
    with pytest.raises(StateMismatchError, match="No weight"):
        load(MODELS["neox"](), path, strict=False)
    (merged := with_lora(2)).merge_adapter()
    with pytest.raises(StateMismatchError, match="unmerge_adapter"):
        load(merged, path)
    MODELS["neox"]().save_pretrained(path)
    with pytest.raises(CheckpointError, match="both a model and an adapter"):
        load(with_lora(2), path)
    load(model := with_lora(2), os.path.join(path, "adapter_model.safetensors"))
    assert_same(model(TOKENS).logits, with_lora(1)(TOKENS).logits)
