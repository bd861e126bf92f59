"""The private torch names that RPC uses. Tests fail when a new torch changes one of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch

_F = TypeVar("_F", bound=Callable[..., Any])

# The base class of `torch.futures.Future`. torch's `then` and `collect_all` return instances of it.
AnyFuture = torch._C.Future

# An operator whose result shares its operand's memory, but not its count of writes.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default

backward_task = torch._C._current_graph_task_id  # the id of this thread's backward pass, or -1

InferenceGuard: Any = torch._C._InferenceMode
without_subclasses = torch._C.DisableTorchFunctionSubclass  # no `__torch_function__` runs in it
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
count_function_modes = torch._C._len_torch_function_stack

# `torch.empty_strided(shape, strides, dtype=dtype, device="cpu")` in two thirds of the time. It
# keeps the GIL, and no torch mode sees it. The shape and the strides must be tuples.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode that intercepts each operator that its own thread runs inside a `with` block.

    Entering torch's own TorchDispatchMode also sets flags for the whole process, which two threads
    would leave wrong. Using one also imports the compiler. This subclass does neither.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> None:
        _python_dispatch._push_mode(self)

    def __exit__(self, *_: object) -> None:
        """Take this mode off the stack, even from under one that the block has left there."""
        above = []
        while (mode := _python_dispatch._pop_mode()) is not self:
            above.append(mode)
        for mode in reversed(above):
            _python_dispatch._push_mode(mode)


class FunctionMode(torch.overrides.TorchFunctionMode):
    """A function mode that stays in force when a coroutine or generator swaps its own modes in."""

    def __exit__(self, *_: object) -> None:
        _set_function_stack([each for each in _function_stack() if each is not self])


def never_compiled(function: _F) -> _F:
    """Like `torch.compiler.disable` for a mode's handler, but without importing the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_compiled_code_eagerly() -> None:
    """Have torch.compile run its functions eagerly on a thread that is inside a `FunctionMode`.

    Under a dispatch mode it does so anyway. But it then raises for `fullgraph=True`, and before
    torch 2.14 it never compiles that code again. The public `set_stance` would affect all threads.
    """
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if hasattr(frames, "_callback_from_stance"):  # another thread may be halfway through the import
        _wrap_stance(frames)


@functools.cache
def _wrap_stance(frames: Any) -> None:
    original = frames._callback_from_stance
    set_count = getattr(frames, "set_fullgraph_compiled_frame_count", lambda count: -1)

    def callback_from_stance(callback: Any) -> Any:
        if not any(isinstance(each, FunctionMode) for each in _function_stack()):
            return original(callback)
        if set_count(-1) >= 0:  # `fullgraph=True` is counting the frames that it compiles
            set_count(1)
        return None

    frames._callback_from_stance = callback_from_stance


@functools.cache
def is_pure_view(op: Any) -> bool:
    """Whether an operator returns a view and reads no element. `reshape`, for one, may copy."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return getattr(op, "is_view", False) and not op.has_kernel_for_dispatch_key(composite)


@functools.cache
def _written_places(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments if hasattr(op, "_schema") else ())
    return [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return those of an operator's arguments that its schema says it writes."""
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in _written_places(op)]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """Return `function.apply` without its Python wrapper, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def node_type(function: type[torch.autograd.Function]) -> Any:
    """Return the class of the nodes that a function puts in a graph."""
    return function._backward_cls


def fail_with(future: Any, raise_error: Callable[[Any], Any], error: object) -> None:
    """Complete a future so that each `wait` calls `raise_error(error)`, which raises afresh.

    The obvious `set_exception` raises the same object every time. That object's traceback holds the
    waiting frame, which holds the future, which holds the exception from C++. The garbage collector
    cannot see that last link, so the cycle would never be freed.
    """
    future._set_unwrap_func(raise_error)
    future.set_result(error)


def on_each_read(future: Any, callback: Callable[[Any], object]) -> None:
    """Have `callback(value)` run on each thread that reads the future, even through `wait_all`."""
    future._set_unwrap_func(callback)


def before_wait_all(callback: Callable[[list[Any]], object]) -> None:
    """Have `torch.futures.wait_all` call `callback(futures)` before it waits.

    Replacing `wait_all` would miss a program that has already imported it by name. So this replaces
    the function that `wait_all` calls, and checks who the caller is.
    """
    collect_all, waiting = torch._C._collect_all, torch.futures.wait_all.__code__

    def collect(futures: list[Any]) -> Any:
        if sys._getframe(1).f_code is waiting:
            callback(futures)
        return collect_all(futures)

    torch._C._collect_all = collect


def _function_stack() -> list[Any]:
    return [*map(torch._C._get_function_stack_at, range(count_function_modes()))]


def _set_function_stack(modes: Sequence[Any]) -> None:
    for _ in range(count_function_modes()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def function_modes() -> tuple[Any, ...]:
    """Return this thread's torch function modes, outermost first, but for any `FunctionMode`."""
    if not count_function_modes():
        return ()
    return tuple(each for each in _function_stack() if not isinstance(each, FunctionMode))


def set_function_modes(modes: tuple[Any, ...]) -> None:
    """Replace the modes that `function_modes` returns. They go first, as a default device must."""
    ours = [each for each in _function_stack() if isinstance(each, FunctionMode)]
    _set_function_stack([*modes, *ours])


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_symbolic_zero(tensor: torch.Tensor) -> bool:
    """Whether this is all zeros and has no memory, as the gradient of `sgn` is."""
    return tensor._is_zerotensor()


def shared_name(storage: torch.UntypedStorage) -> Any:
    """Return what another process on this host passes to `open_shared` to map the same memory."""
    return storage._share_filename_cpu_()


def open_shared(name: Any) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_filename_cpu(*name)


# Returns whether torch.profiler is recording. A `def` would add two Python calls to each round
# trip.
is_profiling = functools.partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")


def argument_defaults(op: Any) -> dict[str, object]:
    """Return the names and defaults of an operator's arguments, in order."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # the attributes that hold a module's state


AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

# These describe the backward pass that this thread is in.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
is_full_pass: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # it was given no `inputs`


_run_backward = torch.autograd.Variable._execution_engine.run_backward
_is_multithreaded = torch._C._is_multithreading_enabled
_set_multithreaded = torch._C._set_multithreading_enabled


def run_engine(
    roots: tuple[Any, ...],
    gradients: tuple[Any, ...],
    retain_graph: bool,
    inputs: tuple[Any, ...] = (),
) -> tuple[torch.Tensor | None, ...]:
    """Run a backward pass, with every node on this thread. Roots and inputs may be edges.

    With `inputs` this is `torch.autograd.grad`, and otherwise `torch.autograd.backward`. It skips
    their checks of the arguments, which take as long as a small graph does.
    """
    was_multithreaded = _is_multithreaded()
    try:
        _set_multithreaded(False)
        return _run_backward(roots, gradients, retain_graph, False, inputs, True, not inputs)
    finally:
        _set_multithreaded(was_multithreaded)


def wants_leaf(node: Any) -> bool:
    """In a pass that was given `inputs`: whether a leaf's node is that of one of them."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it is one, and `autograd.grad` takes its gradient without running it
        return True


def accumulates(leaf: Any) -> bool:
    """In a hook of a leaf: whether the gradient is for its `.grad`, and not for `autograd.grad`."""
    try:
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        return False


def before_partial_passes(callback: Callable[[Any, Any], object]) -> None:
    """Have `callback(roots, inputs)` run before each backward pass that is given `inputs`."""
    module: Any = torch.autograd
    run = module._engine_run_backward

    def checked(roots: Any, *arguments: Any, **options: Any) -> Any:
        if inputs := arguments[3] if len(arguments) > 3 else options.get("inputs"):
            callback(roots, inputs)
        return run(roots, *arguments, **options)

    module._engine_run_backward = checked


def own_parameters(module: torch.nn.Module) -> Any:
    return vars(module).get("_parameters", {}).values()
