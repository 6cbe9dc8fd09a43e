"""Other people's attention kernels. The benchmarks time them, and vea checks them:

vea check benchmarks/peers.py:sage
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

E4M3_LARGEST = 448


def sdpa(
    backend: SDPBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    try:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
            )
    except RuntimeError as error:
        if "No available kernel" in str(error) or "No viable backend" in str(error):
            raise NotImplementedError("PyTorch does not give this call to that back end") from None
        raise


sdpa_flash = functools.partial(sdpa, SDPBackend.FLASH_ATTENTION)
sdpa_efficient = functools.partial(sdpa, SDPBackend.EFFICIENT_ATTENTION)
sdpa_cudnn = functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION)
sdpa_math = functools.partial(sdpa, SDPBackend.MATH)


class Prepared(NamedTuple):
    """A kernel with its operands converted. A causal mask is aligned at the bottom right."""

    call: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor] = lambda out: out  # to the layout and the scale of V


class NotInstalledError(NotImplementedError):
    pass


def installed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise NotInstalledError(f"{module} is not installed") from None


def require_sizes(q: Tensor, v: Tensor, head_sizes: range) -> None:
    if not q.is_cuda or q.size(3) not in head_sizes or v.size(3) != q.size(3):
        raise NotImplementedError("it needs a GPU, and does not take every head size")


def require_square(q: Tensor, k: Tensor, causal: bool) -> None:
    if causal and q.size(2) != k.size(2):
        raise NotImplementedError("its causal mask is aligned otherwise")


def e4m3(x: Tensor) -> tuple[Tensor, Tensor]:
    """Its codes, and its one scale."""
    scale = x.abs().max().float().clamp(min=1e-30) / E4M3_LARGEST
    return (x.float() / scale).to(torch.float8_e4m3fn).contiguous(), scale


def prepare_flash3(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, fp8: bool = False
) -> Prepared:
    attend = installed("flash_attn_interface").flash_attn_func
    require_sizes(q, v, range(16, 257, 16))
    operands = {name: x.transpose(1, 2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)}
    descales = {}
    for name in operands if fp8 else ():
        operands[name], descale = e4m3(operands[name])
        descales[f"{name}_descale"] = descale.repeat(k.shape[:2])

    def call() -> Tensor:
        # With no splits given, it chooses them.
        result = attend(*operands.values(), softmax_scale=scale, causal=causal, num_splits=0, **descales)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return Prepared(call, lambda out: out.transpose(1, 2))


prepare_flash3_fp8 = functools.partial(prepare_flash3, fp8=True)


def prepare_sage(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Prepared:
    attend = installed("sageattention").sageattn
    require_sizes(q, v, range(1, 129))
    require_square(q, k, causal)
    operands = (x.contiguous() for x in (q, k, v))
    return Prepared(functools.partial(attend, *operands, is_causal=causal, sm_scale=scale))


@functools.cache
def cudnn_handle() -> Any:
    return installed("cudnn").create_handle()


@functools.cache
def cudnn_graph(q: torch.Size, k: torch.Size, is_causal: bool, scale: float) -> tuple[Any, list[Any]]:
    """The graph, and its tensors: Q, K, V, six scales, the output and two maxima."""
    cudnn = installed("cudnn")
    fp8, f32 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=fp8, intermediate_data_type=f32, compute_data_type=f32, handle=cudnn_handle()
    )
    one = torch.Size([1] * 4)
    forms = [
        (shape, torch.empty(shape, device="meta").stride(), kind)
        for shape, kind in [(q, fp8), (k, fp8), (one, f32)]
    ]
    inputs = [graph.tensor(*forms[index]) for index in (0, 1, 1, *[2] * 6)]
    out, _, *maxima = graph.sdpa_fp8(
        *inputs, generate_stats=False, attn_scale=scale, use_causal_mask=is_causal
    )
    for tensor, (shape, strides, kind) in zip([out, *maxima], [forms[0], forms[2], forms[2]], strict=True):
        tensor.set_output(True).set_dim(shape).set_stride(strides).set_data_type(kind)
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError:
        raise NotImplementedError("cuDNN has no kernel for this call") from None
    return graph, [*inputs, out, *maxima]


def prepare_cudnn_fp8(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Prepared:
    """sdpa_fp8 of the nvidia-cudnn-frontend wheel. On Hopper its result is FP8 too, and takes V's scale."""
    cudnn = installed("cudnn")
    require_sizes(q, v, range(16, 257, 16))
    require_square(q, k, causal)
    graph, tensors = cudnn_graph(q.shape, k.shape, causal, scale)
    codes, scales = zip(*map(e4m3, (q, k, v)), strict=True)
    of_p, out = torch.full_like(scales[0], E4M3_LARGEST), torch.empty_like(codes[0])
    maxima = torch.zeros_like(of_p), torch.zeros_like(of_p)
    buffers = dict(zip(tensors, [*codes, *scales, 1 / of_p, of_p, 1 / scales[2], out, *maxima], strict=True))
    workspace = q.new_empty(max(1, graph.get_workspace_size()), dtype=torch.uint8)

    def call() -> Tensor:
        cudnn.set_stream(handle=cudnn_handle(), stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(buffers, workspace, handle=cudnn_handle())
        return out

    return Prepared(call, lambda result: (result.float() * scales[2]).to(q.dtype))


def whole_call(
    prepare: Callable[..., Prepared],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require_square(q, k, is_causal)
    call, finish = prepare(q, k, v, is_causal, q.size(3) ** -0.5 if scale is None else scale)
    return finish(call())


flash3 = functools.partial(whole_call, prepare_flash3)
flash3_fp8 = functools.partial(whole_call, prepare_flash3_fp8)
sage = functools.partial(whole_call, prepare_sage)
cudnn_fp8 = functools.partial(whole_call, prepare_cudnn_fp8)


# ---- Decoding from a paged FP8 cache ----

PAGE = 128


def paged_e4m3(k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
    """The pools of K and V as [page, token, KV head, size], their scales, the table and the lengths."""
    batch, kv_heads, keys, size = k.shape
    if not k.is_cuda or keys % PAGE:
        raise NotImplementedError("it needs a GPU, and whole pages")
    codes, scales = zip(*(e4m3(x.transpose(1, 2)) for x in (k, v)), strict=True)
    table = torch.arange(batch * keys // PAGE, dtype=torch.int32, device=k.device).view(batch, -1)
    pools = [x.view(-1, PAGE, kv_heads, size) for x in codes]
    return pools, list(scales), table, table.new_full((batch,), keys)


def prepare_flash3_paged(q: Tensor, k: Tensor, v: Tensor) -> Prepared:
    attend = installed("flash_attn_interface").flash_attn_with_kvcache
    pools, scales, table, lengths = paged_e4m3(k, v)
    query, q_scale = e4m3(q.transpose(1, 2))
    names = "q_descale", "k_descale", "v_descale"
    descales = {name: x.repeat(k.shape[:2]) for name, x in zip(names, [q_scale, *scales], strict=True)}
    call = functools.partial(attend, query, *pools, cache_seqlens=lengths, page_table=table, **descales)
    return Prepared(call, lambda out: out.transpose(1, 2))


def prepare_xqa(q: Tensor, k: Tensor, v: Tensor) -> Prepared:
    attend = installed("flashinfer.decode").xqa_batch_decode_with_kv_cache
    if q.size(2) > 1:
        raise NotImplementedError("drafts need a mask of its own")
    pools, (k_scale, v_scale), table, lengths = paged_e4m3(k, v)
    workspace = q.new_zeros(2**27, dtype=torch.uint8)
    scales = float(k_scale) * q.size(3) ** -0.5, float(v_scale)
    call = functools.partial(attend, q[:, :, 0], tuple(pools), workspace, table, lengths, k.size(2), *scales)
    return Prepared(call, lambda out: out.view(q.shape))


PAGED_FP8 = {"FlashAttention-3 FP8": prepare_flash3_paged, "FlashInfer XQA FP8": prepare_xqa}
