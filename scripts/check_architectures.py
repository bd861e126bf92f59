"""Checks that `checkpoint.load` gives the weights of `from_pretrained`, for every architecture.

    mpiexec -n 2 python scripts/check_architectures.py [--split] [--hub NAME ...] [MODEL_TYPE ...]

For each architecture of transformers, it shrinks the default config, saves a random model with
`save_pretrained`, and loads that folder in two ways: into a plain model, and into one that was
built on the meta device, sharded by FSDP2 and given memory by `to_empty`. It then exports
the model again, and checks what `from_pretrained` makes of that. An architecture is skipped if its
shrunken config gives no small model, or if transformers cannot load its own folder.

With --split it checks `mpirpc.huggingface.from_pretrained` instead: the weights, and for a model
that takes tokens, its logits, gradients and generated tokens, and then `save_pretrained`.
"""

import argparse
import contextlib
import copy
import shutil
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from huggingface_hub import snapshot_download
from mpi4py import MPI
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.models.auto import modeling_auto

import mpirpc.distributed
import mpirpc.huggingface
from mpirpc import checkpoint, cli

WORLD = MPI.COMM_WORLD
MOST_PARAMETERS = 50_000_000
SMALL = {  # the most that a setting may be, by the end of its name
    ("vocab_size",): 300,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "hidden_dim"): 64,
    ("intermediate_size", "ffn_dim", "d_ff", "n_inner", "ffn_hidden_size"): 48,
    ("hidden_layers", "num_layers", "n_layer", "n_layers", "coder_layers", "depth"): 2,
    ("attention_heads", "num_heads", "n_head", "n_heads", "key_value_heads"): 2,
    ("head_dim", "lora_rank", "d_kv"): 32,
    ("experts",): 12,  # over ten, so that their order is not that of their names
    ("experts_per_tok",): 2,
    ("position_embeddings", "n_positions"): 128,
}


def shrunken(config):
    for name, value in list(vars(config).items()):
        most = next((most for ends, most in SMALL.items() if name.endswith(ends)), None)
        with contextlib.suppress(Exception):  # the config refuses it
            if isinstance(value, transformers.PreTrainedConfig):
                shrunken(value)
            elif type(value) is int and most is not None:
                setattr(config, name, min(value, most))
            elif type(value) is int and name.endswith("_token_id"):
                setattr(config, name, min(value, 3))
            elif isinstance(value, list) and name.endswith("layer_types"):
                setattr(config, name, [value[0], value[-1]])
    return config


def small_config(cls):
    """Return the shrunken config, or else the default one if that is small. Raise if neither is."""
    for config in (shrunken(cls.config_class()), cls.config_class()):
        with contextlib.suppress(Exception), torch.device("meta"):
            model = cls(copy.deepcopy(config))
            type(config).from_dict(config.to_dict())  # which checks it
            if sum(each.numel() for each in model.parameters()) <= MOST_PARAMETERS:
                return config
    raise ValueError("no small model")


def saved_folder(cls, folder):
    model = cls(small_config(cls))
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data.normal_()
    for module in model.modules():  # some models zero this row in `from_pretrained`
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight.data[module.padding_idx] = 0
    model.save_pretrained(folder)


def assert_same(model, expected, names):
    found = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    wanted = dict(expected.named_buffers(remove_duplicate=False)) | expected.state_dict()
    for name in names(wanted):
        whole = found[name].full_tensor() if isinstance(found[name], DTensor) else found[name]
        torch.testing.assert_close(whole, wanted[name], rtol=0, atol=0, equal_nan=True, msg=name)


def check_export(cls, model, folder):
    """Our checkpoint, once exported, must give `from_pretrained` the same weights."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        checkpoint.save(model, f"{scratch}/saved", collective=False)
        shutil.copy(f"{folder}/config.json", scratch)
        assert cli.main(["ckpt", "export", f"{scratch}/saved", scratch]) == 0
        assert_same(cls.from_pretrained(scratch), model, lambda _: model.state_dict())


def check(cls, folder, expected, mesh):
    optional = expected._keys_to_ignore_on_load_missing  # they keep their random values
    plain = cls(copy.deepcopy(expected.config)).to(expected.dtype)
    checkpoint.load(plain, folder)
    assert_same(plain, expected, lambda _: expected.state_dict())
    check_export(cls, plain, folder)
    with torch.device("meta"):
        sharded = cls(copy.deepcopy(expected.config))
    if optional or any(not each.dim() for each in sharded.parameters()):
        return "plain only"  # FSDP2 takes no scalar parameter
    fully_shard(sharded, mesh=mesh).to_empty(device="cpu")
    try:
        checkpoint.load(sharded, folder)
    except checkpoint.CheckpointError as error:
        if "non-persistent buffers" not in str(error):
            raise
        return "plain, and names its buffers"
    assert_same(sharded, expected, list)
    return "both"


def loss_and_gradients(model, tokens):
    (loss := model(input_ids=tokens, labels=tokens).loss).backward()
    return loss, {name: each.grad for name, each in model.named_parameters()}


USES = {
    "forward": lambda model, tokens: model(input_ids=tokens)[0],
    "backward": loss_and_gradients,
    "generate": lambda model, tokens: model.generate(tokens, max_new_tokens=4),
    "beams": lambda model, tokens: model.generate(tokens, max_new_tokens=4, num_beams=2),
}


def check_split(cls, folder, expected, mesh):
    if WORLD.rank:
        return "served"
    torch.manual_seed(0)
    expected = cls.from_pretrained(folder)
    torch.manual_seed(0)
    try:
        model = mpirpc.huggingface.from_pretrained(cls, folder, ["rank:1", "rank:0"])
    except ValueError as error:
        if "names no block" not in str(error):
            raise
        return "names no blocks"
    assert_same(model, expected, list)
    tokens, done = torch.arange(5, 15).view(2, 5), ["load"]
    for name, use in USES.items():
        try:
            torch.manual_seed(0)
            wanted = use(expected, tokens)
        except Exception:  # it takes other inputs, or has no such head
            continue
        torch.manual_seed(0)
        torch.testing.assert_close(use(model, tokens), wanted, equal_nan=True, rtol=1e-3, atol=1e-3)
        done.append(name)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(f"{scratch}/split"), expected.save_pretrained(f"{scratch}/whole")
        loaded = (cls.from_pretrained(f"{scratch}/{name}") for name in ("split", "whole"))
        assert_same(*loaded, lambda _: expected.state_dict())
    return " ".join(done)


def outcome_of(check, cls, folder, mesh, is_hubs):
    try:
        problem = None
        if WORLD.rank == 0 and not is_hubs:
            saved_folder(cls, folder)
    except Exception as error:
        problem = repr(error)
    if WORLD.bcast(problem):
        return "skipped"
    try:
        expected, report = cls.from_pretrained(folder, output_loading_info=True)
        if report["missing_keys"] or (report["unexpected_keys"] and not is_hubs):
            return "skipped"
    except Exception:
        return "skipped"
    try:
        return check(cls, folder, expected, mesh)
    except Exception as error:
        print(f"{cls.__name__}: {type(error).__name__}: {error!s:.600}", file=sys.stderr)
        return "FAILED"


def classes(model_types):
    """Yield one class for each architecture, with a language model's head if it has one."""
    names = {**modeling_auto.MODEL_MAPPING_NAMES, **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    names |= modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    for model_type in model_types or sorted(names):
        with contextlib.suppress(Exception):  # it needs a library that is not installed
            name = names[model_type]
            cls = getattr(transformers, name if isinstance(name, str) else name[0])
            if issubclass(cls, transformers.PreTrainedModel):
                yield cls


def wait_for_all_ranks():
    torch.distributed.barrier()  # MPI's own would spin, and slow the rank's handlers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", help="such as llama; by default all")
    parser.add_argument("--hub", nargs="+", default=[], help="check these models instead")
    parser.add_argument("--split", action="store_true", help="put the blocks on other workers")
    options = parser.parse_args()
    checker = check_split if options.split else check
    mpirpc.init_rpc()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.distributed.init_process_group("mpi", init_method="mpi://")
    mesh, outcomes = init_device_mesh("cpu", (WORLD.size,)), Counter()

    def note(name, outcome):
        outcomes[outcome] += 1
        if WORLD.rank == 0:
            print(f"{name}: {outcome}", flush=True)

    for name in options.hub:
        files = ["config.json", "model.safetensors"]
        folder = WORLD.bcast(None if WORLD.rank else snapshot_download(name, allow_patterns=files))
        config = transformers.AutoConfig.from_pretrained(folder)
        base = transformers.MODEL_MAPPING[type(config)]
        for cls in dict.fromkeys([base, getattr(transformers, config.architectures[0])]):
            note(f"{name} as {cls.__name__}", outcome_of(checker, cls, folder, mesh, is_hubs=True))
    for cls in [] if options.hub else classes(options.model_types):
        folder = WORLD.bcast(None if WORLD.rank else tempfile.mkdtemp())
        note(cls.__name__, outcome_of(checker, cls, folder, mesh, is_hubs=False))
        wait_for_all_ranks()
        if WORLD.rank == 0:
            shutil.rmtree(folder)
    torch.distributed.destroy_process_group()
    mpirpc.shutdown()
    if WORLD.rank == 0:
        print(f"transformers {transformers.__version__}: {dict(outcomes)}")
    sys.exit(1 if outcomes["FAILED"] else 0)


if __name__ == "__main__":
    main()
