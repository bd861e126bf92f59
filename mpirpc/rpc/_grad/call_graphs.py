"""Makes a call one autograd node on its caller, so that `loss.backward()` needs no context.

    caller:   inputs --> CallNode --> outputs
                            |  its backward is one call, to `backward` below
                            v
    callee:   Arguments --> the handler's graph --> results        (a `CallGraph`)
                              ^
                          the callee's parameters, whose `.grad` takes their gradients

The result carries an RRef to the callee's `CallGraph`, and the caller's node holds that RRef. So
the graph lives exactly as long as the node, and a call that is never answered leaves nothing
behind.

This works while the graph has the shape of its calls: all that a result depends on is an argument
of the same call, or is the callee's own. A graph that reaches an argument of *another* call, as
when an RRef carries an activation, is *stranded*. A backward pass raises there, and names
`context()`.

Parameters are known across ranks by a `ParameterId`. If the caller has a stand-in for one, its node
has an edge to that. Only if the stand-in has hooks, or `torch.autograd.grad` asks for it, does the
callee *capture* that parameter's gradient and send it back.

`_lock` guards `_sharers`.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd.graph import GradientEdge
from torch.nn import Parameter
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from mpirpc._memory.kinds import count_of_writes
from mpirpc._protocol import wire
from mpirpc.errors import MpirpcError
from mpirpc.rpc._grad import partial_passes
from mpirpc.rpc._grad.nodes import edge_to_node, origin_of, records_graphs, running
from mpirpc.rpc._torch_private import (
    AccumulateGrad,
    accumulates,
    direct_apply,
    is_full_pass,
    keeps_graph,
    run_engine,
    wants_leaf,
)

ParameterId = tuple[int, int]  # its owner's rank, and its `id` there
Arrival = tuple[torch.Tensor, bool]  # a tensor in a message, and whether the original is a leaf
Gradient = torch.Tensor | None

# This rank's stand-ins. Each has the attributes `_parameter_id` and `_has_hooks`.
stand_ins: weakref.WeakValueDictionary[ParameterId, Any] = weakref.WeakValueDictionary()

_ANCHOR = torch.empty(0, requires_grad=True, device="cpu")  # makes a node's outputs require grad
_FunctionNode = torch.autograd.function.FunctionCtx

_lock = threading.RLock()
_sharers: Counter[Any] = Counter()  # for each node, the call graphs that have yet to run it
_strays = WeakIdKeyDictionary()  # leaves that came as arguments, and stand for a caller's tensor


class _LeafNode:
    def __init__(self, node: Any) -> None:
        self.node = node


# The leaves of this rank's call graphs. A call from this rank may lead back to them.
_leaves: weakref.WeakValueDictionary[ParameterId, _LeafNode] = weakref.WeakValueDictionary()


class _CalleesPass(threading.local):
    """The call of `backward` that this thread is serving."""

    arguments: Arguments | None = None
    of_arguments: dict[int, torch.Tensor]  # by their positions in the message
    wanted: Collection[ParameterId] = ()
    captured: dict[ParameterId, torch.Tensor]


_serving = _CalleesPass()


def _refuse_stranded(*_: object) -> NoReturn:
    raise MpirpcError(
        "backward() cannot follow this graph without an autograd context: a tensor that requires "
        "grad has outlived the call that brought it, or has come by an RRef, a stream or a task. "
        "Make the forward pass inside `with mpirpc.autograd.context()`, and use "
        "mpirpc.autograd.backward. Only if nothing behind that tensor needs a gradient, detach() "
        "it."
    )


def _add(gradients: dict[Any, torch.Tensor], key: object, gradient: Gradient) -> None:
    if gradient is not None:
        gradients[key] = gradient + gradients[key] if key in gradients else gradient


class _Stranded(torch.autograd.Function):
    """Begins the graph of a computed tensor that has come by a way with no backward."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensor: list[torch.Tensor]) -> torch.Tensor:
        ctx.is_stranded = True
        partial_passes.guard(ctx, _refuse_stranded)
        return tensor[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _refuse_stranded()


def stranded(tensor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return _Stranded.apply(_ANCHOR, [tensor])


# The callee's side.


class _ArgumentsNode(torch.autograd.Function):
    """Begins the callee's graph. Tensors are passed in a list, for the reason given in `Recv`."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, tensors: list[torch.Tensor], of: Arguments) -> Any:
        ctx.set_materialize_grads(False)
        ctx.arguments = of
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        arguments: Arguments = ctx.arguments
        if _serving.arguments is not arguments:
            raise MpirpcError(
                "this backward pass has reached a tensor that was computed on the caller, and came "
                "as an argument. Return the loss and call backward() there, or use "
                "mpirpc.autograd.context(). To take the argument's gradient yourself, begin with "
                "`x = x.detach().requires_grad_()`."
            )
        for position, gradient in zip(arguments.computed, gradients, strict=True):
            _add(_serving.of_arguments, position, gradient)
        return None, None, None


_link_arguments = direct_apply(_ArgumentsNode)


class Arguments:
    """The tensors that require grad in one request, by their positions in its message.

    A leaf, such as a Parameter, arrives as a leaf, so a handler can train its copy by itself.
    """

    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        self.leaves = {at: tensor for at, (tensor, is_leaf) in enumerate(arrivals) if is_leaf}
        self.computed = [at for at in range(len(arrivals)) if at not in self.leaves]
        for leaf in self.leaves.values():
            if not isinstance(leaf, Parameter):  # a Parameter may have been sent to stay
                _strays[leaf.requires_grad_()] = True
        if self.computed:
            with torch.enable_grad():
                _link_arguments(_ANCHOR, [arrivals[at][0] for at in self.computed], self)

    def keep(self, value: object) -> bool:
        """A `remote` call keeps this value. Return whether that depends on these arguments.

        Any Parameter that it was computed from becomes a stray.
        """
        tensors = [each for each in _items_of(value) if isinstance(each, torch.Tensor)]
        own = set(map(id, self.leaves.values()))
        depends = any(id(each) in own and each in _strays for each in tensors)
        for node in partial_passes.nodes_behind(each.grad_fn for each in tensors):
            if type(node) is AccumulateGrad and id(node.variable) in own:
                depends = _strays[node.variable] = True
            depends |= getattr(node, "arguments", None) is self
        return depends


def _items_of(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def stranded_copy(value: Any) -> Any:
    """Return a tensor, or a plain container of tensors, with graphs that refuse a backward pass."""
    if isinstance(value, torch.Tensor):
        return stranded(value.detach()) if value.requires_grad else value
    if type(value) is dict:
        return {key: stranded_copy(item) for key, item in value.items()}
    return type(value)(map(stranded_copy, value)) if type(value) in (list, tuple) else value


class Dependencies(NamedTuple):
    """What the caller must know of a `CallGraph`. It travels in the result's envelope."""

    inputs: list[int]  # the positions of the arguments that the results depend on
    parameters: list[ParameterId]  # those that they depend on, on any rank
    is_stranded: bool
    hiding: list[int]  # the ranks on which a reentrant checkpoint may hide further parameters


class CallGraph:
    """The graph of one call's results, on the callee."""

    _nodes: Collection[Any] = ()

    def __init__(self, rank: int, arguments: Arguments | None, results: Sequence[torch.Tensor]):
        self._arguments = arguments
        # An edge stays as it is if its tensor is changed in place, and keeps none of its memory.
        self._roots: list[GradientEdge] = []
        self._holders, self._devices = [], []
        for result in results:
            node, number = result.grad_fn, result.output_nr
            # Python's object for a leaf's node or a custom Function's is no safe hold on that node.
            if node is None or isinstance(node, _FunctionNode):
                self._holders.append(holder := edge_to_node(result))
                node, number = holder.next_functions[0]
            self._roots.append(GradientEdge(node, number))
            self._devices.append(result.device)
        self._parameters: dict[ParameterId, _LeafNode] = {}  # those that are leaves here
        nodes, self.needs = self._walk(rank)
        with _lock:
            _sharers.update(nodes)
            self._nodes = nodes

    def _walk(self, rank: int) -> tuple[set[Any], Dependencies]:
        arguments, is_stranded = self._arguments, False
        leaves = arguments.leaves if arguments else {}
        own, inputs, nested = set(map(id, leaves.values())), set(leaves), set()
        edges: list[Any] = [root[:2] for root in self._roots]
        inner: set[Any] = set()
        hiding: set[int] = set()
        for node, number in edges:
            if node is None or node in inner:
                continue
            if type(node) is AccumulateGrad:
                if id(leaf := node.variable) in own:
                    continue
                if leaf is not _ANCHOR:
                    key = getattr(leaf, "_parameter_id", (rank, id(leaf)))
                    known = _leaves.get(key)
                    if known is None or known.node is not node:
                        known = _leaves[key] = _LeafNode(node)
                    self._parameters[key] = known
                    is_stranded |= leaf in _strays
                continue
            if isinstance(node, _FunctionNode):
                facts = vars(node)
                if isinstance(of := facts.get("arguments"), Arguments):
                    is_stranded |= of is not arguments
                    inputs.update([of.computed[number]] if of is arguments else ())
                    continue
                is_stranded |= facts.get("is_stranded", False) or origin_of(node) is not None
                nested.update(facts.get("parameter_ids", ()))
                hiding.update([rank] if "run_function" in facts else facts.get("hiding", ()))
            inner.add(node)
            edges += node.next_functions
        parameters = [*nested.union(self._parameters)]
        return inner, Dependencies(sorted(inputs), parameters, is_stranded, [*hiding])

    def _leave(self) -> bool:
        """This graph needs its nodes no more. Return whether another call's graph does."""
        with _lock:
            nodes, self._nodes, is_shared = self._nodes, (), False
            for node in nodes:
                if (others := _sharers.pop(node) - 1) > 0:
                    _sharers[node], is_shared = others, True
            return is_shared

    def __del__(self) -> None:
        if self._nodes:
            self._leave()

    def run(
        self, gradients: Sequence[Gradient], retain: bool, is_full: bool, wanted: list[ParameterId]
    ) -> list[Gradient]:
        """Return the gradients of `needs.inputs`, followed by those of the wanted parameters."""
        roots, given = [], []
        for root, device, gradient in zip(self._roots, self._devices, gradients, strict=True):
            if gradient is not None:
                roots.append(root)
                given.append(gradient.to(device))
        # Two calls may share part of a graph, as two fetches of one RRef do. The last one frees it.
        retain = retain or self._leave()
        _serving.arguments, _serving.wanted = self._arguments, wanted
        _serving.of_arguments, _serving.captured = {}, {}
        of_arguments, captured = _serving.of_arguments, _serving.captured
        leaves = self._arguments.leaves if self._arguments else {}
        nodes = {key: self._parameters[key].node for key in wanted if key in self._parameters}
        try:
            (_full_pass if is_full else _partial_pass)(roots, given, retain, leaves, nodes)
        finally:
            vars(_serving).clear()
        if not of_arguments.keys() <= set(self.needs.inputs):
            _refuse_stranded()  # a reentrant checkpoint has hidden that argument from the walk
        return [*map(of_arguments.get, self.needs.inputs), *map(captured.get, wanted)]


# Both kinds of pass run every node on this thread, since `_serving` is this thread's.


def _full_pass(
    roots: list[Any], given: list[Any], retain: bool, leaves: dict[int, Any], nodes: dict[Any, Any]
) -> None:
    hooks, own = [], {}
    try:
        for key, node in nodes.items():
            hook = functools.partial(_capture, threading.get_ident(), _serving.captured, key)
            hooks.append(node.register_prehook(hook))
        for position, leaf in leaves.items():  # the handler may have run a backward pass of its own
            own[position], leaf.grad = leaf.grad, None
        run_engine((*roots,), (*given,), retain)
        for position, leaf in leaves.items():
            _add(_serving.of_arguments, position, leaf.grad)
    finally:
        for position, gradient in own.items():
            leaves[position].grad = gradient
        for handle in hooks:
            handle.remove()


def _capture(
    thread: int, captured: dict[Any, Any], key: ParameterId, gradients: tuple[Gradient]
) -> tuple[None] | None:
    if threading.get_ident() != thread:
        return None
    _add(captured, key, gradients[0])
    return (None,)


def _partial_pass(
    roots: list[Any], given: list[Any], retain: bool, leaves: dict[int, Any], nodes: dict[Any, Any]
) -> None:
    """Asking for the anchor's gradient runs the nodes of the arguments and of nested calls."""
    leaves = {position: leaf for position, leaf in leaves.items() if leaf.requires_grad}
    inputs = [_ANCHOR, *leaves.values(), *(node.variable for node in nodes.values())]
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(roots, inputs, given, retain, allow_unused=True)
    for position, gradient in zip(leaves, found[1:], strict=False):
        _add(_serving.of_arguments, position, gradient)
    for key, gradient in zip(nodes, found[1 + len(leaves) :], strict=True):
        _add(_serving.captured, key, gradient)


def backward(
    graph: Any, retain: bool, is_full: bool, wanted: list[ParameterId] | None, *gradients: Gradient
) -> list[Gradient] | None:
    """What a `CallNode` calls on the callee. `graph` is the RRef. None stands for an empty list."""
    return graph.local_value().run(gradients, retain, is_full, wanted or []) or None


# The caller's side.


class AnsweredCall(NamedTuple):
    """What a result's node needs of the call that it answers."""

    inputs: Sequence[torch.Tensor] = ()  # the tensors that require grad, in the message's order
    address: Any = None  # of the actor, whose later turn the backward takes
    timeout: float | None = None


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        one = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        return one.expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0]


def as_they_are_now(inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return tensors with the same places in the graph, which later in-place changes do not move.

    A call that nobody waits for needs these, since its node is made only when the result comes.
    """
    return [each if each.is_leaf or each.is_nested else _Edge.apply(each) for each in inputs]


class CallNode(torch.autograd.Function):
    """Its tensor arguments are the anchor, the inputs that were used, and then `_local_forms`."""

    @staticmethod
    def forward(ctx: Any, outputs: list[torch.Tensor], facts: dict[str, Any], *_: Any) -> Any:
        ctx.set_materialize_grads(False)
        vars(ctx).update(facts)
        if ctx.is_stranded:
            partial_passes.guard(ctx, _refuse_stranded)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        inputs = len(ctx.devices)
        found: list[Gradient] = [None] * (inputs + len(ctx.local_forms))
        if {*map(type, gradients)} == {type(None)}:
            return None, None, None, *found
        _check_can_run(ctx)
        is_full, graph = is_full_pass(), ctx.graph
        edges = () if is_full else ctx.next_functions
        wanted = {}  # by their places in `found`, the local forms that need their gradients here
        for at, (key, form) in enumerate(ctx.local_forms, inputs):
            if getattr(form, "_has_hooks", False) if is_full else wants_leaf(edges[1 + at][0]):
                wanted[at] = key, form.device
        # The gradients that this rank's own caller wants go straight on to it.
        passed_on = set(ctx.parameter_ids).intersection(_serving.wanted) if _serving.wanted else ()
        keys = [*{key for key, _ in wanted.values()}.union(passed_on)]
        arguments = (graph, keeps_graph(), is_full, keys or None, *gradients)
        if reply := graph._host.call(
            graph._owner, backward, arguments, None, ctx.timeout, wire.CALL, ctx.address
        ):
            captured = dict(zip(keys, reply[inputs:], strict=True))
            for key in passed_on:
                _add(_serving.captured, key, captured.pop(key))
            for at, device in enumerate(ctx.devices):
                found[at] = _moved(reply[at], device)
            for at, (key, device) in wanted.items():
                found[at] = _moved(captured.get(key), device)
        return None, None, None, *found


def _moved(gradient: Gradient, device: torch.device) -> Gradient:
    return None if gradient is None else gradient.to(device)


_link_results = direct_apply(CallNode)


def _check_can_run(ctx: Any) -> None:
    if ctx.is_stranded:
        _refuse_stranded()
    if running.backward_pass is not None:
        raise MpirpcError(
            "the loss depends on a call that was made outside the autograd context. Make the "
            "forward pass inside the `with` block, or use loss.backward() and no context. To make "
            "calls again in a backward pass, use torch.utils.checkpoint."
        )
    if torch.is_grad_enabled():
        raise MpirpcError(
            "create_graph=True cannot follow a call: there are no higher-order gradients across "
            "workers. Compute that gradient inside one call."
        )
    if ctx.hiding and any(key[0] in ctx.hiding and it._has_hooks for key, it in stand_ins.items()):
        raise MpirpcError(
            "a remote parameter has a gradient hook, and its owner has used a checkpoint with "
            "use_reentrant=True, inside which that hook cannot run. Pass use_reentrant=False."
        )


def _local_forms(key: ParameterId) -> list[torch.Tensor]:
    """Return this rank's stand-in for a parameter, and the parameter itself if it is here."""
    stand_in, leaf = stand_ins.get(key), _leaves.get(key)
    found = [] if stand_in is None else [stand_in]
    return found if leaf is None or leaf.node.variable is stand_in else [*found, leaf.node.variable]


def link_results(
    arrivals: Sequence[Arrival], graph: Any, needs: Dependencies, call: AnsweredCall
) -> None:
    """Make the tensors of a result, in place, the outputs of a new `CallNode`."""
    if not records_graphs():
        with torch.inference_mode(False), torch.enable_grad():
            return link_results(arrivals, graph, needs, call)
    is_stranded = needs.is_stranded or max(needs.inputs, default=-1) >= len(call.inputs)
    inputs = [] if is_stranded else [call.inputs[at] for at in needs.inputs]
    own = [(key, it) for key in needs.parameters for it in _local_forms(key) if it.requires_grad]
    facts = {
        "graph": graph,
        "address": call.address,
        "timeout": call.timeout,
        "devices": [each.device for each in inputs],
        "local_forms": own,
        "parameter_ids": needs.parameters,
        "is_stranded": is_stranded,
        "hiding": needs.hiding,
    }
    outputs = [it.detach() if isinstance(it, Parameter) else it for it, _ in arrivals]
    _edges = [edge_to_node(each) for each in inputs if each.is_leaf]  # held until the return
    _link_results(outputs, facts, _ANCHOR, *inputs, *[tensor for _, tensor in own])
    for (tensor, is_leaf), output in zip(arrivals, outputs, strict=True):
        if tensor is not output:
            _pass_gradients_on(tensor, output)
        elif is_leaf:
            tensor.retain_grad()
    return None


def _pass_gradients_on(copy: torch.Tensor, output: torch.Tensor) -> None:
    """A Parameter arrives as a leaf, so a hook sends its gradients on to the original.

    That ends once the copy has been written to, since it is then a parameter of its own.
    """
    writes, leaf = count_of_writes(output), weakref.ref(copy)  # `output` shares the copy's count

    @unserializable_hook
    def pass_on(gradient: Gradient) -> None:
        is_over = output.grad_fn.graph._host.lifetime.is_over  # type: ignore[union-attr]
        if is_over or count_of_writes(output) != writes:
            hook.remove()
        elif gradient is not None and running.backward_pass is None and accumulates(leaf()):
            output.backward(gradient, retain_graph=True)

    hook = copy.register_hook(pass_on)


def guard_aliases(tensors: Sequence[torch.Tensor]) -> None:
    """These tensors of one message share memory, and autograd does not know them as views.

    So an in-place change to one would silently give another the wrong gradient.
    """
    aliases = [each.detach() for each in tensors]  # with the same counts, and without the graph
    before = [*map(count_of_writes, aliases)]

    def check(own: int, gradient: Gradient) -> None:
        changed = (count_of_writes(each) != old for each, old in zip(aliases, before, strict=True))
        if gradient is not None and any(is_so for at, is_so in enumerate(changed) if at != own):
            raise MpirpcError(
                "tensors that came in one message share memory, and one of them was changed in "
                "place, which autograd cannot follow. Send the whole tensor alone, and take the "
                "views on the receiver."
            )

    for at, tensor in enumerate(tensors):
        if tensor.requires_grad:
            tensor.register_hook(unserializable_hook(functools.partial(check, at)))
