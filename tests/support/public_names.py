"""Lists all that a release promises: names, signatures, flags, variables, extras and entry points.

`tests/unit/test_releases.py` holds the code to the lists in `tests/data/releases`. To add a list:

    python tests/support/public_names.py CHECKOUT > tests/data/releases/COMMIT.json
"""

import argparse
import ast
import configparser
import contextlib
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

PROTOCOL = re.compile(r"__(await|call|contains|enter|eq|exit|getattr|getitem|hash|iter|len)__")
INCIDENTAL = re.compile(r" at 0x\w+|: \d+(?=>)")  # in a repr: an address, or a signal's number
VARIABLE = re.compile(r"MPIRPC_[A-Z_]+|MPIEXEC")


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


def one_a_line(entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    if not (checkout / "mpirpc" / "__init__.py").exists():
        parser.error(f"{checkout} is not a checkout of mpirpc")
    sys.path[0] = str(checkout)
    print(one_a_line(interface(checkout)), end="")


if __name__ == "__main__":
    main()
