"""Every public name has a docstring, which describes each of its arguments and its result."""

import inspect
import re

import pytest

from mpirpc.rpc.internal import Future
from tests.support import public_names

NOT_BUILT_BY_USERS = {"ShardedTensor", "Update", "SaveFuture", "Future"}


def section(text, *titles):
    found = re.search(rf"(?m)^(?:{'|'.join(titles)}):\n((?: .*\n?)+)", text)
    return found[1] if found else ""


def gaps(value):
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    text = inspect.cleandoc(value.__doc__ or "")
    is_class = inspect.isclass(value)
    if not text or (is_class and text.startswith(f"{value.__name__}(")):  # as `dataclass` makes one
        return ["a docstring"]
    if not inspect.isfunction(value.__init__ if is_class else value):
        return []
    if is_class and value.__name__ in NOT_BUILT_BY_USERS:
        return []
    signature = inspect.signature(value)
    if signature.return_annotation == "NoReturn":  # it refuses, whatever it is given
        return [] if section(text, "Raises") else ["the error"]
    entries = re.findall(r"(?m)^    (\S[^:]*):", section(text, "Args", "Attributes"))
    described = set(re.findall(r"\w+", " ".join(entries)))
    arguments = [name for at, name in enumerate(signature.parameters) if at or is_free(value)]
    found = [name for name in arguments if name not in described]
    found += [f"{name} is no argument" for name in sorted(described - {*arguments})]
    has_result = signature.return_annotation not in ("None", None)
    is_described = text.startswith("Return ") or section(text, "Returns", "Yields")
    if has_result and not is_class and not is_described:
        found.append("the result")
    return found


def is_free(value):
    return next(iter(inspect.signature(value).parameters)) not in ("self", "cls")


def public():
    """With the class of a call's future, which has no public name."""
    for path, value in {**public_names.public_objects(), "Future": Future}.items():
        yield path, value
        for base in filter(public_names.is_ours, getattr(value, "__mro__", ())):
            for name, member in vars(base).items():
                is_code = inspect.isroutine(member) or isinstance(member, property)
                if is_code and not name.startswith("_"):
                    yield f"{base.__name__}.{name}", member


def test_nothing_is_left_undescribed():
    assert {path: found for path, value in public() if (found := gaps(value))} == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Add.\n\nArgs:\n    a, *more: Numbers.\n\nReturns:\n    The sum.", []),
        ("Add a and more.\n\nArgs:\n    a: As\n        more: is.", ["more", "the result"]),
        ("Add.\n\nArgs:\n    a, b, more: Numbers.\n\nYields:\n    Sums.", ["b is no argument"]),
        ("Return the sum.\n\nArgs:\n    a, more: Numbers.", []),
        (None, ["a docstring"]),
    ],
)
def test_a_gap_is_named(text, expected):
    def add(a, *more) -> int: ...

    add.__doc__ = text
    assert gaps(add) == expected
