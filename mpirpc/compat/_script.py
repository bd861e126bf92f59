"""TorchScript under compat: a scripted function as the target of a call, and one that makes calls.

A scripted function cannot be pickled. As in torch, it is sent by its qualified name, so the callee
must have scripted it too.

TorchScript's operators for RPC go straight to torch's own agent, which is not running. So a
scripted function that has any of them is run as the Python function that it was compiled from. For
a scripted method that original is not at hand, so it raises an error that says what to do.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from mpirpc.compat import _torch_private
from mpirpc.errors import MpirpcError
from mpirpc.rpc.internal import AnyFuture

_RPC_IN_GRAPH = re.compile(r"prim::rpc_|aten::(get_gradients|dist_backward)\b|RRef[(\[]")

_call_function = torch.jit.ScriptFunction.__call__
_call_method = torch.ScriptMethod.__call__
_found: dict[str, Any] = {}  # scripted functions, by qualified name


def _uses_rpc(compiled: Any) -> bool:
    return _has_rpc(compiled.graph)


def _has_rpc(graph: Any) -> bool:
    """Return whether a graph, or anything that it calls or forks, uses RPC."""
    graph = _torch_private.inlined(graph)
    text = re.sub(r" # .*|\[value=\".*", "", str(graph))  # drop source paths and string constants
    forks = [node for node in graph.findAllNodes("prim::fork") if node.hasAttribute("Subgraph")]
    return bool(_RPC_IN_GRAPH.search(text)) or any(_has_rpc(node.g("Subgraph")) for node in forks)


def _refusal(name: str) -> MpirpcError:
    return MpirpcError(
        f"{name} uses RPC, an RRef or distributed autograd inside TorchScript, which only torch's "
        "own agent can serve. Move that part to a method marked @torch.jit.ignore, or leave the "
        "module unscripted."
    )


def _function_uses_rpc(function: Any) -> bool:
    notes = function.__dict__
    if "_mpirpc_uses_rpc" not in notes:
        notes["_mpirpc_uses_rpc"] = _uses_rpc(function)
    return notes["_mpirpc_uses_rpc"]


def call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `ScriptFunction.__call__`."""
    if not _function_uses_rpc(function):
        return _call_function(function, *args, **kwargs)
    original = _torch_private.python_original(function)
    if original is None:
        raise _refusal(function.name)
    return original(*args, **kwargs)


def call_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `ScriptMethod.__call__`, to explain the failure of a method that uses RPC."""
    try:
        return _call_method(method, *args, **kwargs)
    except RuntimeError as error:
        if _uses_rpc(method):
            raise _refusal(method.name) from error
        raise


def fork(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `torch._C.fork`, which would run compiled code without `call_function`."""
    if type(function) is torch.jit.ScriptFunction and _function_uses_rpc(function):
        function = functools.partial(call_function, function)
    return _torch_private.fork(function, *args, **kwargs)


def _find(name: str) -> Any:
    function = _found.get(name) or _torch_private.find_script_function(name)
    if function is None:
        raise MpirpcError(
            f"attempted to get undefined function {name}: script it on the callee too, in the "
            "same order among the functions of that name"
        )
    return _found.setdefault(name, function)


def reduce_function(function: Any) -> Any:
    return _find, (function.qualified_name,)


class ScriptTarget:
    """A scripted function as the target of a call. It holds only the name, so it can be pickled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.__qualname__ = name.removeprefix("__torch__.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return _find(self.name)(*args, **kwargs)
        except torch.jit.Error as error:  # this is not a RuntimeError, which is what callers catch
            raise RuntimeError(str(error)) from None


class AsyncScriptTarget(ScriptTarget):
    _mpirpc_async = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if not isinstance(result, AnyFuture):
            raise MpirpcError(
                "Async functions must return an IValue of Future type, but got "
                f"{type(result).__name__} from {self.__qualname__}"
            )
        return result


def async_target(function: Any) -> AsyncScriptTarget:
    _found[function.qualified_name] = function  # nothing else keeps its Python original alive
    return AsyncScriptTarget(function.qualified_name)


def target(function: Any, args: Any, kwargs: Any) -> ScriptTarget:
    """Return the target for a scripted function, after checking the arguments against its schema.

    torch checks them on the caller, so a mismatch raises at once even from `rpc_async`.
    """
    parameters = function.schema.arguments
    given, named = len(args or ()), (kwargs or {}).keys()
    problem = None
    if given + len(named) > len(parameters):
        problem = f"expected at most {len(parameters)} argument(s), not {given + len(named)}"
    elif unknown := named - {parameter.name for parameter in parameters[given:]}:
        problem = f"got an Unknown keyword argument {min(unknown)!r}"
    else:
        for parameter in reversed(parameters[given:]):
            if parameter.name not in named and not parameter.has_default_value():
                problem = f"is missing value for argument {parameter.name!r}"
    if problem is not None:
        raise RuntimeError(f"{function.name}() {problem}. Declaration: {function.schema}")
    return ScriptTarget(function.qualified_name)
