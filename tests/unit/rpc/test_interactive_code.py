"""What is typed at a prompt goes by value, and what is in a file by name."""

import builtins
import sys
import types

import pytest

from mpirpc._memory.pool import StoragePool
from mpirpc._protocol import wire
from mpirpc.rpc._serialization.codec import Codec, decode

VERSIONS = {
    "function": "def it(): return {}",
    "helper": "def helper(): return {}\ndef it(): return helper()",
    "global": "value = {}\ndef it(): return value",
    "decorated": "import torch\n@torch.no_grad()\ndef it(): return {}",
    "cached": "import functools\n@functools.cache\ndef it(): return {}",
    "class": "class it(int):\n def __new__(cls): return {}",
    "instance": "class A:\n def __call__(self): return {}\nit = A()",
}


@pytest.fixture
def main(monkeypatch):
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.delattr(sys, "ps1", raising=False)
    return vars(module)


def send(function):
    """Returns what reads the call, as its callee would, and runs it."""
    data, _ = Codec({}, 1 << 16, StoragePool(0)).encode((function, (), None), None, None)
    return lambda: decode(wire.Message(0, bytes(wire.HEADER.size) + data))[0]()


def type_in(main, source, file="<stdin>"):
    exec(compile(source, file, "exec"), main)


@pytest.mark.parametrize("source", VERSIONS.values(), ids=VERSIONS)
@pytest.mark.parametrize("mark", [(sys, "ps1"), (builtins, "__IPYTHON__")], ids=["prompt", "cell"])
def test_an_edited_one_runs_its_new_code_where_the_old_one_is(main, monkeypatch, source, mark):
    monkeypatch.setattr(*mark, True, raising=False)
    type_in(main, source.format(2))
    run = send(main["it"])
    type_in(main, source.format(1))
    assert run() == 2


@pytest.mark.parametrize("kind", ["function", "decorated", "cached", "class"])
@pytest.mark.parametrize("has_prompt", [False, True])
def test_a_scripts_own_go_by_name(main, monkeypatch, tmp_path, kind, has_prompt):
    script = tmp_path / "script.py"
    script.write_text(VERSIONS[kind].format(1))
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.setattr(sys, "orig_argv", ["python", "-i", str(script)])
    if has_prompt:
        monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    type_in(main, script.read_text(), str(script))
    scripts = send(main["it"])
    type_in(main, VERSIONS[kind].format(2))
    edited = send(main["it"])
    type_in(main, VERSIONS[kind].format(3))
    assert (scripts(), edited()) == (3, 2 if has_prompt else 3)
