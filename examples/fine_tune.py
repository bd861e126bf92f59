"""Generates with a model from the Hugging Face Hub, fine-tunes it, and saves it.

    pip install '.[huggingface]'
    mpiexec -n 3 python examples/fine_tune.py --output tuned

Rank 0 runs this program, and holds the embeddings and the head. The other ranks hold the blocks.
Run it again with more --steps, and it resumes from Trainer's latest checkpoint.
"""

import argparse

import transformers
from transformer import positive, read_text
from transformers.trainer_utils import get_last_checkpoint

import mpirpc
import mpirpc.huggingface

WINDOW = 64  # tokens in each sample


def main(options):
    workers = mpirpc.workers()
    devices = [f"{worker.name}/{options.device}" for worker in workers[1:] or workers]
    model_class = transformers.AutoModelForCausalLM
    model = mpirpc.huggingface.from_pretrained(model_class, options.model, devices)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)

    def generate():
        prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
        return tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=20)[0])

    print(f"before: {generate()!r}")
    tokens = tokenizer(read_text(options.text), return_tensors="pt", verbose=False).input_ids[0]
    samples = [{"input_ids": it, "labels": it} for it in tokens.unfold(0, WINDOW, WINDOW)]
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        logging_steps=5,
        save_total_limit=1,
        use_cpu=options.device == "cpu",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output))
    print(f"after: {generate()!r}")
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", help="a file to train on; by default Python's own help")
    parser.add_argument("--prompt", default="The return statement")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--device", default="cpu", help="where each worker keeps its blocks")
    parser.add_argument("--output", required=True, help="a folder for checkpoints and the model")
    options = parser.parse_args()
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            main(options)
