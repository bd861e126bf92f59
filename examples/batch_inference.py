"""Finds the nearest topic for each line of a text, with a model of the Hub on every worker.

    mpiexec -n 3 python examples/batch_inference.py --output topics.jsonl

Each worker has an actor, which loads the model once and takes batches whenever it is free. The
topics' embeddings are one array, which all actors of a host share. Kill the job at any time, and
run it again: it skips the lines that the output has already. Needs the extra `huggingface`.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics as PYTHON_HELP

import torch
from tqdm import tqdm

import mpirpc


class Labeller:
    def __init__(self, name):
        from transformers import AutoModel, AutoTokenizer, logging

        logging.disable_progress_bar()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).requires_grad_(False)

    def embed(self, texts):
        tokens = self.tokenizer(
            texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        hidden = self.model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return torch.nn.functional.normalize(hidden.sum(1))

    def label(self, batch, topics):
        """Return a record for each line of a batch, which maps their numbers to their texts."""
        names, embeddings = topics.to_here()
        nearest = (self.embed([*batch.values()]) @ embeddings.T).argmax(1)
        found = zip(batch, nearest, strict=True)
        return [{"line": line, "text": batch[line], "topic": names[at]} for line, at in found]


def lines_of(path):
    text = path.read_text(encoding="utf-8-sig") if path else "\n".join(PYTHON_HELP.values())
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def resume(output, lines):
    """Return the numbers of the lines that are done. Drop a record that a kill has cut short."""
    with output.open("a+b") as file:
        file.seek(0)
        *records, rest = file.read().split(b"\n")
        done = {record["line"]: record["text"] for record in map(json.loads, records)}
        if not (done.items() <= lines.items() and rest[:1] in (b"", b"{")):
            raise SystemExit(f"{output} is not the output for this input")
        file.truncate(file.tell() - len(rest))
    return done.keys()


def drive(options):
    lines = lines_of(options.input)
    done = resume(options.output, lines)
    left = [(number, line) for number, line in lines.items() if number not in done]
    print(f"{len(done)} of {len(lines)} lines are done already", flush=True)
    workers = mpirpc.workers()[1:] or mpirpc.workers()
    # `from_pretrained` is not safe on threads, so each model gets a process of its own.
    pool = mpirpc.ActorGroup(workers, Labeller, (options.model,), timeout=0, isolate=True)
    names = [*lines_of(options.topics).values()] if options.topics else [*PYTHON_HELP]
    topics = mpirpc.put((names, torch.cat([*pool.map("embed", batched(names, options.batch))])))
    batches = [*map(dict, batched(left, options.batch))]
    with options.output.open("a") as file, tqdm(total=len(lines), initial=len(done)) as bar:
        for records in pool.map("label", batches, [topics] * len(batches), unordered=True):
            file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            bar.update(len(records))


def batched(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, required=True, help="a file of JSON lines")
    parser.add_argument("--input", type=Path, help="a text (default: Python's own help)")
    parser.add_argument("--topics", type=Path, help="one on each line (default: that help's)")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch", type=int, default=32, help="lines in one call")
    options = parser.parse_args()
    with mpirpc.init_rpc() as me:
        if me.id == 0:
            drive(options)


if __name__ == "__main__":
    main()
