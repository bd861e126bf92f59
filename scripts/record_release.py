"""Records what a release promises, so that the tests hold every later one to it.

    python scripts/record_release.py CHECKOUT tests/data/releases/NAME

`interface.json` has the public names, signatures, flags, environment variables, extras and entry
points. `pickles.json` has public objects as that release pickles them, each under the expression
that made it. With no folder, the interface is printed.
"""

import argparse
import ast
import base64
import configparser
import contextlib
import dataclasses
import importlib
import inspect
import json
import pickle
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

PROTOCOL = re.compile(r"__(await|call|contains|enter|eq|exit|getattr|getitem|hash|iter|len)__")
INCIDENTAL = re.compile(r" at 0x\w+|: \d+(?=>)")  # in a repr: an address, or a signal's number
VARIABLE = re.compile(r"MPIRPC_[A-Z_]+|MPIEXEC")

# Each is given to `evaluate`. Every public exception is added.
PICKLED = [
    "mpirpc.Options()",
    "mpirpc.Options(rpc_timeout=5.5, num_worker_threads=3, device_maps={'ps': {0: 1}}, "
    "pickler=mpirpc.Pickler(), max_message_bytes=1 << 20, max_nesting_depth=7, "
    "max_calls_in_flight=9, inline_bytes=11, piece_bytes=13, buffer_pool_bytes=15)",
    "mpirpc.Pickler()",
    "mpirpc.SharedMemoryPickler()",
    "mpirpc.WorkerInfo('trainer3', 4)",
    "sharding.ChunkShardingSpec(-1, ['rank:1/cpu', 'rank:0/cuda:2'])",
    "sharding.EnumerableShardingSpec([sharding.ShardMetadata([0, 0], [2, 3], 'rank:1/cpu'), "
    "sharding.ShardMetadata([2, 0], [1, 3], 'rank:0/cpu')])",
    "sharding.ShardMetadata([4, 0], [2, 3], 'rank:5/cuda:1')",
    "sharding.Shard.from_tensor_and_offsets(torch.arange(6.0).view(2, 3), [4, 0], 1)",
    "sharding.TensorProperties(torch.bfloat16, requires_grad=True)",
    "sharding.ChunkShardingSpec(0, ['rank:0/cpu', 'rank:1/cpu'])"
    ".build_metadata([5, 3], sharding.TensorProperties(torch.int32))",
    "sharding.full(sharding.ChunkShardingSpec(0, ['rank:0/cpu', 'rank:1/cpu']), (5, 3), 7.0)",
    "checkpoint.CheckpointManager('/runs/one', 2, keep_every=10, keep_best=1, mode='max', "
    "collective=False, timeout=9.0)",
    "checkpoint.LoadReport(['a.b'], ['c'], {'d': 'has another shape'})",
    "checkpoint.MetadataIndex('model.weight', [2, 0], 1)",
    "checkpoint.PerRank({'position': 12}, on_resize='wrap')",
]


def public_modules(package=None):
    package = package or importlib.import_module("mpirpc")
    yield package
    for _, name, _ in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not name.startswith("_") and name not in ("cli", "internal"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{name}"))


def public_objects():
    """By path."""
    found = {}
    for module in public_modules():
        found[module.__name__] = module
        own = [
            name
            for name, value in vars(module).items()
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
        ]
        for name in getattr(module, "__all__", own):
            found[f"{module.__name__}.{name}"] = getattr(module, name)
    return found


def parameters(function):
    """Each as its name, its kind and, if it has one, its default."""
    return [
        [each.name, each.kind.name.lower()]
        + ([] if each.default is each.empty else [INCIDENTAL.sub("", repr(each.default))])
        for each in inspect.signature(function).parameters.values()
    ]


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "mpirpc"


def names():
    objects = public_objects()
    for path, value in objects.items():
        if inspect.ismodule(value):
            yield path, {}
        elif inspect.isclass(value):
            bases = [
                base.__name__
                for base in value.__mro__[1:-1]
                if not is_ours(base) or any(base is each for each in objects.values())
            ]
            yield path, {"bases": sorted(bases)}
            yield from members(path, value)
        else:
            yield path, {"parameters": parameters(value)} if callable(value) else {}


def members(path, cls):
    if inspect.isfunction(cls.__init__):
        yield f"{path}()", {"parameters": parameters(cls)}
    own = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        own |= {field.name for field in dataclasses.fields(cls)}
    for name in sorted(own):
        value = inspect.getattr_static(cls, name, None)
        if name.startswith("_"):
            if PROTOCOL.fullmatch(name) and value is not None:
                yield f"{path}.{name}", {}
        elif isinstance(value, staticmethod | classmethod):
            yield f"{path}.{name}", {"static": True, "parameters": parameters(getattr(cls, name))}
        elif inspect.isfunction(value):
            yield f"{path}.{name}", {"parameters": parameters(value)[1:]}
        else:
            is_fixed = isinstance(value, property) and value.fset is None
            yield f"{path}.{name}", {"attribute": ["get"] if is_fixed else ["get", "set"]}


def commands(*words):
    """The arguments of `mpirpc WORDS`, from the parser that would print its help."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        importlib.import_module("mpirpc.cli").main([*words, "--help"])
    command, parser = " ".join(["mpirpc", *words]), print_help.call_args.args[0]
    positional = [action for action in parser._actions if not action.option_strings]
    required = [
        action.option_strings or positional.index(action)
        for action in parser._actions
        if action.required and action.nargs not in ("*", argparse.REMAINDER)
    ]
    yield command, {"required": required}
    for action in parser._actions:
        entry = {"nargs": action.nargs, "default": repr(action.default)}
        if action.choices is not None:
            entry["choices"] = sorted(map(str, action.choices))
        for name in action.option_strings or [f"argument {positional.index(action)}"]:
            yield f"{command} {name}", entry
        if action.metavar == "COMMAND":
            for choice in action.choices:
                yield from commands(*words, choice)


def plugin():
    for name in importlib.import_module("mpirpc.testing").pytest_plugins:
        module, pytest = importlib.import_module(name), mock.Mock(option=None)
        for hook in ("pytest_addoption", "pytest_configure"):
            if hasattr(module, hook):
                getattr(module, hook)(pytest)
        for call, arguments, options in pytest.mock_calls:
            if call.endswith("addoption"):
                for flag in arguments:
                    yield f"pytest {flag}", {"action": options.get("action", "store")}
            elif call == "addini":
                yield f"pytest setting {arguments[0]}", {"default": options.get("default")}
            elif call == "addinivalue_line":
                yield f"pytest marker {arguments[1].partition('(')[0]}", {}
        for fixture, value in vars(module).items():
            # The first is how pytest marks one before version 8.4.
            if hasattr(value, "_pytestfixturefunction") or "Fixture" in type(value).__name__:
                yield f"pytest fixture {fixture}", {}


def variables(checkout):
    """Those that the code names and the docs describe."""
    docs = "".join(page.read_text(encoding="utf-8") for page in checkout.glob("docs/*.md"))
    for file in checkout.glob("mpirpc/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and VARIABLE.fullmatch(text) and text in docs:
                yield f"environment variable {text}", {}


def packaging(checkout):
    setup = configparser.ConfigParser()
    setup.read(checkout / "setup.cfg", encoding="utf-8")
    for extra in setup["options.extras_require"]:
        yield f"extra {extra}", {}
    for group, lines in setup["options.entry_points"].items():
        for line in lines.strip().splitlines():
            name, _, target = line.partition(" = ")
            yield f"entry point {group} {name}", {"target": target}


def interface(checkout):
    return dict([*names(), *commands(), *plugin(), *variables(checkout), *packaging(checkout)])


def evaluate(expression):
    """As the second of two ranks."""
    import torch

    import mpirpc
    from mpirpc import checkpoint, sharding
    from mpirpc.testing import fake_world

    scope = {"torch": torch, "mpirpc": mpirpc, "checkpoint": checkpoint, "sharding": sharding}
    with fake_world(1, 2):
        return eval(expression, scope)


def pickles():
    errors = {
        value: f"{path}('rank 1: a message')"
        for path, value in public_objects().items()
        if inspect.isclass(value) and issubclass(value, BaseException)
    }
    return {
        expression: base64.b64encode(pickle.dumps(evaluate(expression), 4)).decode()
        for expression in [*PICKLED, *errors.values()]
    }


def one_a_line(entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", help="a new folder for the record")
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    if not (checkout / "mpirpc" / "__init__.py").exists():
        parser.error(f"{checkout} is not a checkout of mpirpc")
    if options.folder is not None and options.folder.exists():
        parser.error(f"{options.folder} exists, and a release's record never changes")
    sys.path.insert(0, str(checkout))
    text = one_a_line(interface(checkout))
    if options.folder is None:
        print(text, end="")
        return
    pickled = one_a_line(pickles())
    options.folder.mkdir(parents=True)
    (options.folder / "interface.json").write_text(text)
    (options.folder / "pickles.json").write_text(pickled)


if __name__ == "__main__":
    main()
