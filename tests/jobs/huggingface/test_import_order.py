"""`TrainingArguments` that are made before `mpirpc.huggingface` is imported."""

import socket

import pytest

from tests.support.launch import mpiexec, succeeded, write_script

pytestmark = pytest.mark.any_mpi


def test_a_driver_gets_an_error_and_trains_alone_after_the_import(tmp_path):
    source = """
        import pytest
        import mpirpc

        with mpirpc.init_rpc() as me:
            if me.id == 0:
                from transformers import TrainingArguments

                with pytest.raises(mpirpc.MpirpcError, match="import mpirpc.huggingface before"):
                    TrainingArguments("run", use_cpu=True)
                import mpirpc.huggingface

                print(TrainingArguments("run", use_cpu=True).world_size)
        """
    assert succeeded(mpiexec(2, write_script(tmp_path, source), cwd=tmp_path)) == "1\n"


def test_a_group_that_accelerate_made_serves_all_ranks_but_no_remote_model(tmp_path):
    source = """
        import pytest, torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        import mpirpc

        arguments = TrainingArguments("run", use_cpu=True, max_steps=1)
        assert arguments.world_size == 2
        with mpirpc.init_rpc() as me:
            if me.id == 0:
                config = GPT2Config(vocab_size=8, n_layer=1, n_embd=4, n_head=1, n_positions=4)
                GPT2LMHeadModel(config).save_pretrained("model")
                load = mpirpc.huggingface.from_pretrained
                model = load(GPT2LMHeadModel, "model", ["worker1/cpu"])
                data = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))] * 16
                with pytest.raises(mpirpc.MpirpcError, match="import mpirpc.huggingface before"):
                    Trainer(model, arguments, train_dataset=data).train()
                print("refused")
        torch.distributed.destroy_process_group()
        """
    # While this is bound and not listening, Linux gives the port to no other test, and torch's
    # store can still listen on it.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        job = mpiexec(2, write_script(tmp_path, source), cwd=tmp_path, env=env)
    assert succeeded(job).endswith("refused\n")
