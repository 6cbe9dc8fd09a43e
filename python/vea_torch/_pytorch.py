"""All that vea_torch uses of PyTorch's private names. A new PyTorch may need changes here, and only here."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalBias
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_C: Any = torch._C
_is_compiling = torch.compiler.is_compiling
_count_dispatch_modes, _is_tracing = _C._len_torch_dispatch_stack, _C._is_tracing
_SDPA_KERNELS = {
    SDPBackend.MATH.value: "math",
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "efficient",
}

# ---- What is being done to a call. The public ways, where there are any, cost microseconds. ----

is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
is_in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active


def computes_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_being_traced(tensor: Tensor) -> bool:
    """Whether the compiler is trying out an operator on this stand-in for a tensor."""
    return type(tensor) is not Tensor and TracingContext.try_get() is not None


def is_wrapper(tensor: Tensor) -> bool:
    """Such as a distributed or a quantized tensor."""
    return bool(is_traceable_wrapper_subclass(tensor))


def is_ordinary(*tensors: Tensor) -> bool:
    """Whether the tensors hold their values in memory, and nothing traces or transforms what is done to them.

    The dispatcher costs more than a small launch does, so such calls go around it.
    """
    if _is_compiling() or has_torch_function(tensors):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_neg():
            return False
    return not (_count_dispatch_modes() or is_in_func_transform() or _is_tracing() or computes_tangents())


def sdpa_kernel_name(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool) -> str:
    """The kernel that scaled_dot_product_attention would run now: "math", "flash", "efficient" or "cudnn"."""
    is_grouped = q.ndim > 2 and k.ndim > 2 and q.size(-3) != k.size(-3)
    choice = torch._fused_sdp_choice(q, k, v, mask, 0.0, is_causal, enable_gqa=is_grouped)
    return _SDPA_KERNELS.get(choice, "cudnn")


def sdpa_settings() -> Hashable:
    """All but its arguments that decides how scaled_dot_product_attention runs on a GPU."""
    return (
        _C._get_cudnn_sdp_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_deterministic_algorithms(),
        is_autocasting() and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        *_C._get_sdp_priority_order(),
    )


# ---- Tensors and modules ----


def _with_cuda(name: str) -> Any:
    return getattr(_C, f"_cuda_{name}", None)  # a build for the CPU has none


current_gpu: Callable[[], int] = _with_cuda("getDevice")
current_raw_stream: Callable[[int], int] = _with_cuda("getCurrentRawStream")
keep_the_gpu_busy: Callable[[int], None] = _with_cuda("sleep")  # for so many cycles

# These take a half or a third of torch.empty's time, and use the current GPU.
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # by shape, strides and dtype
empty_on_cpu: Empty = _C._dynamo.guards._empty_strided_cpu
empty_on_gpu: Empty = _C._dynamo.guards._empty_strided_cuda
allocate_on_stream: Callable[[int, int], int] = _with_cuda("cudaCachingAllocator_raw_alloc")
# Only work that comes later on that stream can get the memory.
release_on_stream: Callable[[int], None] = _with_cuda("cudaCachingAllocator_raw_delete")


def assert_on_the_device(condition: Tensor, message: str) -> None:
    """It does not wait, so a graph can hold it. On a GPU a failure ends the process's use of CUDA."""
    torch._assert_async(condition, message)


COMPILED_CHILD = "_orig_mod"  # the name under which torch.compile's wrapper holds a module


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Unlike getattr, it does not look through torch.compile's wrapper."""
    return module._modules.get(name)


# ---- A dispatch key that no tensor has, which a thread can turn on ----

_KEY_NAME = "TESTING_ONLY_GenericMode"  # PyTorch keeps it free for modes such as vea's
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_libraries: list[Any] = []


def set_key(is_on: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(_KEY, is_on)


def is_key_on() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(_KEY))


def register_under_key(operator: str, kernel: Callable[..., Tensor]) -> None:
    """Makes `kernel` serve an operator of aten where the key is on. All others fall through the key."""
    library: Any = torch.library
    everything, aten = library.Library("_", "IMPL"), library.Library("aten", "IMPL")
    everything.fallback(library.fallthrough_kernel, _KEY_NAME)
    aten.impl(operator, kernel, _KEY_NAME)
    _libraries.extend([everything, aten])
    # Operators that take functions, such as torch.cond, have a dispatcher of their own in Python.
    operators: Any = torch._ops
    operators._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for higher_order in operators._higher_order_ops.values():
        higher_order.fallthrough(_KEY)


def wrap_causal_bias(wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
    """Replaces the function that computes attention with a causal bias, and takes SDPA's arguments."""
    CausalBias._dispatch = staticmethod(wrap(CausalBias._dispatch))  # type: ignore[method-assign]


# ---- Teaching Dynamo ----


def mark_static_address(tensor: Tensor) -> None:
    """Lets the compiler's CUDA graphs change the tensor in place. It does not load the compiler."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def trace_instead(function: Any, replacement: Any, when: Callable[[], bool]) -> None:
    """Where Dynamo meets a function of PyTorch's while `when()` holds, it traces the replacement."""
    from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable

    handlers = TorchInGraphFunctionVariable._get_handlers()
    earlier = handlers.get(function)

    def trace(variable: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        if when():
            return UserFunctionVariable(replacement).call_function(translator, list(args), kwargs)
        return earlier and earlier(variable, translator, *args, **kwargs)  # None leaves the call to Dynamo

    handlers[function] = trace


def trace_with_site(operator: Any, unknown: str, name_site: Callable[[list[tuple[str, type]]], str]) -> None:
    """Where Dynamo meets the operator with `unknown` as its first argument, it puts in a name for the place.

    `name_site` gets the running modules from the outermost, each as an attribute path and a class.
    """
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    def path(source: str) -> str:
        """From L['self'].layers.0, or L['self']._modules['layers']._modules['0']."""
        dotted = re.sub(r"\._modules\['([^']*)'\]", r".\1", source)
        return re.sub(rf"^\w+(\[[^]]*\])+\.?|{COMPILED_CHILD}\.?", "", dotted).rstrip(".")

    def trace(variable: Any, translator: Any, site: Any, *args: Any) -> Any:
        if site.as_python_constant() != unknown:
            return None
        modules = [(path(source), kind) for source, kind in translator.nn_module_stack.values()]
        return variable.call_function(translator, [ConstantVariable.create(name_site(modules)), *args], {})

    TorchInGraphFunctionVariable._get_handlers()[operator] = trace
