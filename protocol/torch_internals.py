"""Every private name of torch that lossfleet uses. No other file spells one out.

A name is looked up when it is first asked for, as ``from torch_internals import run_backward``. So
this module loads without torch, and a name that a new torch lacks stops only the code that needs
it, with an error that says which. A test looks up every name, and lists those that are gone.
"""

import contextlib
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .errors import FleetError

# What each name stands for, as "module:attribute".
NAMES = {
    # Autograd.
    "run_backward": "torch.autograd:Variable._execution_engine.run_backward",
    "next_node_number": "torch._C._autograd:_get_sequence_nr",
    "backward_keeps_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
    "top_saved_tensors_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "pop_saved_tensors_hooks": "torch._C._autograd:_pop_saved_tensors_default_hooks",
    "push_saved_tensors_hooks": "torch._C._autograd:_push_saved_tensors_default_hooks",
    "gradient_of": "torch._C:TensorBase.grad.__get__",
    "set_gradient": "torch._C:TensorBase.grad.__set__",
    "spied_run_backward": "torch.autograd:_engine_run_backward",  # see `spy_on_autograd`
    # torch.func.
    "transforms_active": "torch._C:_are_functorch_transforms_active",
    "without_transforms": "torch._C:_DisableFuncTorch",
    "is_wrapped_by_transform": "torch._C._functorch:is_functorch_wrapped_tensor",
    "unwrap_one_transform": "torch._C._functorch:get_unwrapped",
    "unwrap_dead_wrappers": "torch._functorch.utils:unwrap_dead_wrappers",
    "active_transforms": "torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters",
    "VmapInterpreter": "torch._functorch.pyfunctorch:VmapInterpreter",
    "add_batch_dim": "torch._C._functorch:_add_batch_dim",
    # Running a group under vmap.
    "is_batched": "torch._C._functorch:is_batchedtensor",
    "unwrap_batched": "torch._C._functorch:_unwrap_batched",
    "current_transform_level": "torch._C._functorch:maybe_current_level",
    "vmap_level": "torch._functorch.vmap:vmap_increment_nesting",
    "load_vmap_decompositions": "torch._functorch.predispatch:lazy_load_decompositions",
    "vmap_fallback_is_on": "torch._C._functorch:_is_vmap_fallback_enabled",
    "set_vmap_fallback": "torch._C._functorch:_set_vmap_fallback_enabled",
    "outside_innermost_transform": "torch._functorch.pyfunctorch:temporarily_pop_interpreter_stack",
    "preserving_dispatch_keys": "torch._C:_PreserveDispatchKeyGuard",
    "without_innermost_function_mode": "torch.overrides:_pop_mode_temporarily",
    "autocast_is_on": "torch._C:_is_any_autocast_enabled",
    "at_end_of_backward": "torch.autograd:Variable._execution_engine.queue_callback",
    "swap_contents": "torch._C:_swap_tensor_impl",
    "storage_use_count": "torch._C:_storage_Use_Count",
    "AnyOperator": "torch._ops:OperatorBase",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # The older vmap, behind ``is_grads_batched=True``.
    "is_legacy_batched": "torch._C._functorch:is_legacy_batchedtensor",
    "add_legacy_batch_dim": "torch:_add_batch_dim",
    "remove_legacy_batch_dim": "torch:_remove_batch_dim",
    "enter_legacy_vmap": "torch._C:_vmapmode_increment_nesting",  # both return the new depth
    "leave_legacy_vmap": "torch._C:_vmapmode_decrement_nesting",
    # Tensors.
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "flatten_dense_tensors": "torch._C._nn:flatten_dense_tensors",
    "swap_tensors": "torch._C:_swap_tensor_impl",
    "copy_each": "torch:_foreach_copy_",
    # Recording operations.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "without_dispatch_modes": "torch._C:_DisableTorchDispatch",
    "without_function_modes": "torch._C:DisableTorchFunction",
    "current_backward": "torch._C:_current_graph_task_id",
    # Modes.
    "deterministic_algorithms": "torch._C:_get_deterministic_algorithms",
    "deterministic_only_warns": "torch._C:_get_deterministic_algorithms_warn_only",
    "set_deterministic_algorithms": "torch._C:_set_deterministic_algorithms",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    # Operators, and scripted modules.
    "OperatorNamespace": "torch._ops:_OpNamespace",
    "OperatorPacket": "torch._ops:OpOverloadPacket",
    "OperatorOverload": "torch._ops:OpOverload",
    "CustomOperator": "torch._library.custom_ops:CustomOpDef",
    "operator_schemas": "torch._C:_jit_get_schemas_for_operator",
    "defined_operators": "torch.library:_defs",
    "custom_operators": "torch._library.custom_ops:OPDEFS",
    "CompiledModule": "torch._C:ScriptModule",
    "wrap_compiled_module": "torch.jit._recursive:wrap_cpp_module",
    # The compiler, the tracer and the profiler.
    "set_compiler_strategy": "torch._C._dynamo.eval_frame:set_code_exec_strategy",
    "CompilerStrategy": "torch._C._dynamo.eval_frame:_FrameExecStrategy",
    "SKIP_FRAME": "torch._C._dynamo.eval_frame:_FrameAction.SKIP",
    "is_tracing": "torch._C:_is_tracing",
    "profiler_enabled": "torch._C._autograd:_profiler_enabled",
}

# Private attributes of torch's objects.
parameters_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("_buffers")
submodules_of: Callable[[Any], dict[str, Any]] = operator.attrgetter("_modules")
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
forward_pre_hooks_of: Callable[[Any], dict[int, Any]] = operator.attrgetter("_forward_pre_hooks")
number_of_node: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
sparse_indices_of: Callable[[Any], Any] = operator.methodcaller("_indices")  # coalesced or not
sparse_values_of: Callable[[Any], Any] = operator.methodcaller("_values")
base_of: Callable[[Any], Any] = operator.attrgetter("_base")  # of a view; else None
version_of: Callable[[Any], int] = operator.attrgetter("_version")
overload_of_custom_op: Callable[[Any], Any] = operator.attrgetter("_opoverload")
function_of_custom_op: Callable[[Any], Any] = operator.attrgetter("_init_fn")
BACKWARD_CLASS = "_backward_cls"  # an attribute of each autograd Function's class
# It takes `torch.backends.mha`.
attention_has_fast_path: Callable[[Any], bool] = operator.attrgetter("_is_fastpath_enabled")
# It takes `torch.distributions`.
validates_arguments: Callable[[Any], bool] = operator.attrgetter("Distribution._validate_args")
# It takes the module named `GLOBAL_HOOKS_HOME`.
global_hook_tables: Callable[[Any], tuple[dict[int, Any], ...]] = operator.attrgetter(
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
GLOBAL_HOOKS_HOME = "torch.nn.modules.module"


def parametrizations_are_cached() -> bool:
    """Whether a ``parametrize.cached()`` is open."""
    return bool(sys.modules["torch.nn.utils.parametrize"]._cache_enabled)


def wrap_imports(wrapper: Callable[[Any, Any], Any]) -> Callable[[], None]:
    """Patches Python, so that each import that runs a module calls ``wrapper(load, spec)``.

    No public hook sees an import end. Returns the function that undoes the patch.
    """
    machinery: Any = sys.modules["importlib._bootstrap"]
    load = machinery._load_unlocked
    machinery._load_unlocked = functools.partial(wrapper, load)
    return functools.partial(setattr, machinery, "_load_unlocked", load)


def storage_id(tensor: Any) -> int:
    """Equal for plain tensors that share memory. A sparse tensor has no storage of its own."""
    is_dense = tensor.layout is sys.modules["torch"].strided
    return int(tensor.untyped_storage()._cdata) if is_dense else id(tensor)


def set_aside_tensor_hooks(tensor: Any) -> Callable[[], None]:
    """Empties the tables that `register_hook` adds to. Returns what puts them back.

    They belong to the Python object, so `swap_tensors` leaves them behind.
    """
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    tables = {name: getattr(tensor, name) for name in names}
    for name in names:
        setattr(tensor, name, None)

    def put_back() -> None:
        for name, table in tables.items():
            setattr(tensor, name, table)

    return put_back


def parametrize_cache() -> dict[Any, Any]:
    """The tensors that ``parametrize.cached()`` holds."""
    cache: dict[Any, Any] = sys.modules["torch.nn.utils.parametrize"]._cache
    return cache


def forward_mode_is_on() -> bool:
    """Whether a `dual_level` of forward-mode differentiation is open."""
    return bool(sys.modules["torch.autograd.forward_ad"]._current_level >= 0)


@contextlib.contextmanager
def outside_legacy_vmap() -> Iterator[None]:
    """Suspends the older vmap, which refuses random draws, and on torch 2.11 `backward`."""
    enter, leave = __getattr__("enter_legacy_vmap"), __getattr__("leave_legacy_vmap")
    # The depth belongs to a thread, so on a device's autograd thread it is already 0.
    depth = enter() - 1
    for _ in range(depth + 1):
        leave()
    try:
        yield
    finally:
        for _ in range(depth):
            enter()


class AutogradSpy(Protocol):
    """Is told what Python code does with autograd. `gradient_of` and `run_backward` tell nobody."""

    def on_empty_gradient(self, tensor: Any, reader: str) -> None:
        """Code of the module named `reader` has read the tensor's `.grad`, and found None."""

    def on_assignment(self, tensor: Any) -> None:
        """The tensor's `.grad` has been set."""

    def on_backward(self, outputs: Any, inputs: Any, accumulates: bool) -> None:
        """`torch.autograd.grad` is about to run; or if it `accumulates`, `backward`."""


class _GradProperty(property):
    """Stands for `Tensor.grad`. A `TorchFunctionMode` knows an attribute by this name."""

    __name__ = "grad"

    @property
    def __objclass__(self) -> Any:
        """Importing torch 2.11's compiler asks each attribute of `Tensor` for its owner."""
        return sys.modules["torch"]._C.TensorBase


def spy_on_autograd(spy: AutogradSpy) -> Callable[[], None]:
    """Patches `Tensor.grad` and the way into autograd's engine. Returns what undoes that."""
    torch = sys.modules["torch"]
    run, attribute = torch.autograd._engine_run_backward, torch._C.TensorBase.grad
    earlier = vars(torch.Tensor).get("grad")

    def read(tensor: Any) -> Any:
        if (gradient := attribute.__get__(tensor)) is None:
            spy.on_empty_gradient(tensor, sys._getframe(1).f_globals.get("__name__", ""))
        return gradient

    def assign(tensor: Any, gradient: Any) -> None:
        attribute.__set__(tensor, gradient)
        spy.on_assignment(tensor)

    def run_seen(outputs: Any, *arguments: Any, **options: Any) -> Any:
        _seeds, _retain, _create, inputs, *_ = arguments
        spy.on_backward(outputs, inputs, options["accumulate_grad"])
        return run(outputs, *arguments, **options)

    def undo() -> None:
        torch.autograd._engine_run_backward = run
        if earlier:
            torch.Tensor.grad = earlier
        else:
            del torch.Tensor.grad

    torch.autograd._engine_run_backward = run_seen
    torch.Tensor.grad = _GradProperty(read, assign, attribute.__delete__)
    return undo


@contextlib.contextmanager
def spying_on_functions_and_hooks(
    on_function: Callable[[type], None], on_hooks: Callable[[], None]
) -> Iterator[None]:
    """Patches two steps that no mode sees, to tell of each just before it happens.

    One applies a Function that has no `setup_context`, which raises under vmap. The other sets
    hooks on saved tensors.
    """
    autograd = sys.modules["torch"].autograd
    function, hooks = autograd.Function, autograd.graph.saved_tensors_hooks
    inherited_setup, enter = function.setup_context, hooks.__enter__

    class SetupContext:
        """`Function.apply` looks it up first, unless the Function has its own."""

        def __get__(self, instance: object, owner: type) -> Any:
            on_function(owner)
            return inherited_setup

    def enter_seen(self: Any) -> None:
        on_hooks()
        enter(self)

    function.setup_context, hooks.__enter__ = SetupContext(), enter_seen
    try:
        yield
    finally:
        hooks.__enter__ = enter
        del function.setup_context


@contextlib.contextmanager
def hidden_from_modules(mode: object) -> Iterator[None]:
    """Patches `has_torch_function`, so that the modules of `torch.nn` do not notice `mode`.

    Under a mode, a transformer leaves its fast path for one that treats padding differently.
    """
    overrides: Any = sys.modules["torch.overrides"]
    has_torch_function = overrides.has_torch_function

    def answer(values: Any) -> Any:
        is_module = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.nn.")
        if not is_module or __getattr__("function_modes")()[-1:] != [mode]:
            return has_torch_function(values)
        with __getattr__("without_innermost_function_mode")():
            return has_torch_function(values)

    overrides.has_torch_function = answer
    try:
        yield
    finally:
        overrides.has_torch_function = has_torch_function


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import torch

    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise FleetError(
            f"lossfleet needs {NAMES[name].replace(':', '.')}, which torch {torch.__version__} "
            "lacks. Upgrade lossfleet, or install an older torch."
        ) from error
    return found
