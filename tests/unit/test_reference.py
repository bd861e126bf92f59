"""docs/api.md has every public name with its true signature, and every flag and variable."""

import ast
import re

import pytest

from tests.support import public_names
from tests.support.launch import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
NOT_FOR_USERS = {
    "mpirpc.rpc",  # it has no public names
    "mpirpc.sharding.ShardedTensor()",
    "mpirpc.weights.Update()",
    "mpirpc shell --terminal",
    "mpirpc status --on-node",
}


def code_in(text):
    return re.findall(r"`([^`]+)`", re.sub(r"(?m)^```text\n|\n```$", "`", text))


def sections(text, marks):
    parts = re.split(rf"(?m)^{marks} (.*)\n", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def spelled(default):
    """As the page writes a default: "..." unless it is a literal."""
    try:
        value = ast.literal_eval(default)
    except (SyntaxError, ValueError):
        return "..."
    return f"{value:g}" if isinstance(value, float) else repr(value).replace("'", '"')


def spellings(name, parameters):
    """The whole signature, and then its beginnings, which end in "..."."""
    stars, words, last = {"var_positional": "*", "var_keyword": "**"}, [], None
    for parameter, kind, *default in parameters:
        if last == "positional_only" != kind:
            words.append("/")
        if kind == "keyword_only" and last not in (kind, "var_positional"):
            words.append("*")
        words.append("=".join([stars.get(kind, "") + parameter, *map(spelled, default)]))
        last = kind
    forms = [words, *([*words[:length], "..."] for length in range(len(words)))]
    return [f"{name}({', '.join(form)})" for form in forms]


def code_for(page, module, owners):
    """What the module's section says, or of the members of these classes."""
    section = sections(page, "##").get(f"`{module}`", "")
    if not owners:
        return code_in(section)
    own = [text for title, text in sections(section, "###").items() if owners & {*code_in(title)}]
    qualified = [code.partition(".") for code in code_in(section)]
    return [*code_in("".join(own)), *(rest for owner, _, rest in qualified if owner in owners)]


def omissions(page):
    objects = public_names.public_objects()
    entries = {path: entry for path, entry in public_names.names() if path not in NOT_FOR_USERS}
    for path, entry in entries.items():
        parent, _, name = path.removesuffix("()").rpartition(".")
        cls = objects[parent] if isinstance(objects.get(parent), type) else None
        if name.startswith("__"):
            continue
        if cls is None and "parameters" not in entry:
            if not re.search(rf"`({path}|{name})\b", page):
                yield path
            continue
        bases = cls.__mro__ if cls else ()
        owners = {base.__name__ for base in bases if public_names.is_ours(base)}
        code = code_for(page, cls.__module__ if cls else parent, owners)
        if "parameters" not in entry:
            # A field may stand in the signature of its class.
            code += [
                each for each in code_for(page, cls.__module__, ()) if cls.__name__ + "(" in each
            ]
            code += re.findall(rf"(?m)^\| `{cls.__name__}\(\.\.\.\).*", page)
            if not re.search(rf"\b{name}\b", " ".join(code)):
                yield path
            continue
        written = {each for each in code if each.startswith(f"{name}(")}
        is_inherited = any(name in vars(b) for b in bases if not public_names.is_ours(b))
        true = spellings(name, entry["parameters"])
        if not written & {*true} and (written or not is_inherited):
            yield f"{parent}.{true[0]}"


def test_every_name_is_there_with_its_signature():
    assert list(omissions(PAGE)) == []


@pytest.mark.parametrize(
    ("old", "new", "omitted"),
    [
        ("to_here(timeout=-1)", "to_here(timeout=60)", "mpirpc.RRef.to_here(timeout=-1)"),
        ("`read(path)`", "`read(folder)`", "mpirpc.checkpoint.read(path)"),
        ("`Publisher.close()`", "", "mpirpc.weights.Publisher.close()"),
        ("| `piece_bytes` |", "| |", "mpirpc.Options.piece_bytes"),
        ("`CheckpointWarning`", "", "mpirpc.checkpoint.CheckpointWarning"),
    ],
)
def test_an_omission_is_named(old, new, omitted):
    assert list(omissions(PAGE.replace(old, new))) == [omitted]


def test_every_command_is_there_with_its_flags():
    usages = [code.split() for code in code_in(sections(PAGE, "##")["The command line"])]
    usages = [[word.strip("[]") for word in usage] for usage in usages]
    for path in dict(public_names.commands()).keys() - NOT_FOR_USERS:
        *command, last = path.split()
        if last not in ("-h", "--help") and "argument" not in command:
            assert any(it[: len(command)] == command and last in it for it in usages), path


def test_every_variable_is_there():
    variables = {path.split()[-1] for path, _ in public_names.variables(ROOT)}
    assert variables <= {*code_in(sections(PAGE, "##")["Environment variables"])}


def test_all_of_the_plugin_is_there():
    code = {each.partition("(")[0] for each in code_for(PAGE, "mpirpc.testing", ())}
    assert {path.split()[-1] for path, _ in public_names.plugin()} <= code
