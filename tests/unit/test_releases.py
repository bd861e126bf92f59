"""The public names of each release still hold. `tests/support/public_names.py` lists them."""

import dataclasses
import inspect
import json
import sys
import typing

import pytest
import torch

from tests.support import public_names
from tests.support.launch import ROOT, run, succeeded

RELEASES = sorted((ROOT / "tests" / "data" / "releases").glob("*.json"))
# CHANGELOG.md explains each of these.
CHANGED_ON_PURPOSE = {
    "mpirpc.Executor(): the default of retries is no longer 2",
    "mpirpc.Options(): the default of piece_bytes is no longer 1073741824",
}
POSITIONAL = ("positional_only", "positional_or_keyword")
MAY_GROW = ("attribute", "bases", "choices")


def is_inherited_from_torch(name):
    """The record leaves out the methods that a remote module takes unchanged from torch's."""
    return name.startswith("mpirpc.nn.Remote") and hasattr(torch.nn.Module, name.split(".")[-1])


def breaks(old, new):
    """What a program written for the interface `old` could trip over in `new`."""
    for name, entry in old.items():
        if name not in new:
            if not is_inherited_from_torch(name):
                yield f"{name} is gone"
            continue
        for key, was in entry.items():
            now = new[name].get(key)
            if now is None and was is not None:
                yield f"{name} was {entry}, and is now {new[name]}"
            elif key == "parameters":
                yield from (f"{name}: {each}" for each in parameter_breaks(was, now))
            elif key in MAY_GROW:
                yield from (f"{name}: {each} has left its {key}" for each in was if each not in now)
            elif key == "required":
                yield from (f"{name}: {each} is now required" for each in now if each not in was)
            elif was != now:
                yield f"{name}: its {key} was {was}, and is now {now}"


def parameter_breaks(old, new):
    kept = []
    for at, (name, kind, *default) in enumerate(old):
        if kind.startswith("var_"):
            # A new parameter before `*args` would take its first value.
            candidates = new[at : at + 1] if kind == "var_positional" else new
            found = [each for each in candidates if each[1] == kind]
        elif kind == "keyword_only":
            found = [e for e in new if e[0] == name and e[1] in (kind, "positional_or_keyword")]
        elif kind == "positional_only":
            found = [each for each in new[at : at + 1] if each[1] in POSITIONAL]
        else:
            found = [each for each in new[at : at + 1] if each[:2] == [name, kind]]
        if not found:
            yield f"{name} is gone, has moved, or is passed in another way"
        elif default and found[0][2:] != default:
            yield f"the default of {name} is no longer {default[0]}"
        kept += found
    for each in new:
        if each not in kept and len(each) == 2 and not each[1].startswith("var_"):
            yield f"{each[0]} is now required"


@pytest.fixture(scope="module")
def interface():
    return json.loads(succeeded(run([sys.executable, public_names.__file__, ROOT])))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.stem)
def test_nothing_public_has_gone_or_changed(release, interface):
    promised = json.loads(release.read_text())
    del promised["mpirpc.weights.Update()"]  # the docs never showed this constructor
    found = sorted(set(breaks(promised, interface)) - CHANGED_ON_PURPOSE)
    assert not found, f"programs written for release {release.stem} break:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, *more, d=3, **named: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, x=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_signature_may_only_grow(new, is_compatible):
    old, parameters = (lambda a, b=1, *, c=2: None), public_names.parameters
    found = list(parameter_breaks(parameters(old), parameters(new)))
    assert (not found) == is_compatible, found


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mpirpc.RRef.to_here", None, "is gone"),
        ("environment variable MPIRPC_WARN_AFTER", None, "is gone"),
        ("mpirpc.sharding.ShardedTensor.shape", {"attribute": None}, "and is now"),
        ("mpirpc.DeadlineError", {"bases": ["MpirpcError"]}, "TimeoutError has left its bases"),
        ("mpirpc doctor --timeout", {"default": "5"}, "its default was 120"),
        ("mpirpc doctor", {"required": [["--new"]]}, "is now required"),
    ],
)
def test_a_break_is_named(interface, name, change, message):
    changed = {key: entry for key, entry in interface.items() if key != name}
    if change is not None:
        changed[name] = interface[name] | change
    found = list(breaks(interface, changed))
    assert all(each.startswith(name) for each in found) and message in "\n".join(found)


@pytest.fixture(scope="module")
def classes():
    found = public_names.public_objects()
    return {path: value for path, value in found.items() if inspect.isclass(value)}


def test_public_classes_carry_a_public_path(classes):
    paths = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes.values()}
    assert [path for path, cls in paths.items() if classes.get(path) is not cls] == []


def test_the_annotations_of_public_dataclasses_can_be_resolved(classes):
    for cls in filter(dataclasses.is_dataclass, classes.values()):
        if sys.version_info < (3, 11) and "_" in cls.__annotations__:
            continue  # typing refuses KW_ONLY there
        assert typing.get_type_hints(cls).keys() >= cls.__annotations__.keys()
    hints = typing.get_type_hints(classes["mpirpc.sharding.Shard"])
    assert hints == {"tensor": torch.Tensor, "metadata": classes["mpirpc.sharding.ShardMetadata"]}
