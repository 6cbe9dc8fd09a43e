"""Other libraries' kernels. Each raises ImportError where it is not installed."""

import importlib
from typing import Any

import torch
from torch import Tensor

from .timers import Eager, Graph, Launcher, Timed
from .workloads import Case

E4M3_LARGEST = 448.0


def _in_e4m3(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Its codes, and its one scale."""
    scale = tensor.abs().amax().float() / E4M3_LARGEST
    return (tensor.float() / scale).to(torch.float8_e4m3fn), scale


def _require(case: Case, causal_needs_square: bool) -> None:
    work = case.work
    if work.pattern or not case.q.is_cuda:
        raise NotImplementedError("it is timed on plain and causal problems on a GPU")
    if causal_needs_square and work.causal and work.queries != work.keys:
        raise NotImplementedError("its causal mask is aligned at the top left")


def flash3(case: Case, in_fp8: bool) -> Timed:
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    _require(case, causal_needs_square=False)
    tensors, keywords = [x.transpose(1, 2).contiguous() for x in (case.q, case.k, case.v)], {}
    if in_fp8:
        for index, name in enumerate("qkv"):
            tensors[index], scale = _in_e4m3(tensors[index])
            keywords[f"{name}_descale"] = scale.expand(case.work.batch, case.work.kv_heads).contiguous()

    def call() -> Tensor:
        result = function(*tensors, causal=case.work.causal, num_splits=0, **keywords)  # 0: it chooses
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out

    return Graph(Launcher(call, lambda out: out.transpose(1, 2)))


def sage(case: Case) -> Timed:
    function = importlib.import_module("sageattention").sageattn
    _require(case, causal_needs_square=True)
    return Eager(Launcher(lambda: function(case.q, case.k, case.v, is_causal=case.work.causal)))


def cudnn_fp8(case: Case) -> Timed:
    """sdpa_fp8 of the nvidia-cudnn-frontend wheel. On Hopper its result is FP8 too."""
    cudnn: Any = importlib.import_module("cudnn")
    _require(case, causal_needs_square=True)
    try:
        return _cudnn_graph(cudnn, case)
    except cudnn.cudnnGraphNotSupportedError as cause:
        raise NotImplementedError("cuDNN has no FP8 kernel for this shape") from cause


def _cudnn_graph(cudnn: Any, case: Case) -> Timed:
    fp8, f32, device = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, case.q.device
    handle = cudnn.create_handle()
    graph = cudnn.pygraph(io_data_type=fp8, intermediate_data_type=f32, compute_data_type=f32, handle=handle)

    def scalar(value: Tensor | float) -> Tensor:
        return torch.full((1, 1, 1, 1), float(value), device=device)

    given = {"scale_s": scalar(E4M3_LARGEST), "descale_s": scalar(1 / E4M3_LARGEST)}
    for name, tensor in zip("qkv", (case.q, case.k, case.v), strict=True):
        given[name], scale = _in_e4m3(tensor)
        given[f"descale_{name}"] = scalar(scale)
    given["scale_o"] = 1 / given["descale_v"]  # a result is no larger than V
    ports = {
        name: graph.tensor(
            name=name, dim=list(x.shape), stride=list(x.stride()), data_type=fp8 if name in "qkv" else f32
        )
        for name, x in given.items()
    }
    out_port, _, *peak_ports = graph.sdpa_fp8(
        **ports, attn_scale=case.work.head_dim**-0.5, use_causal_mask=case.work.causal, generate_stats=False
    )
    out = torch.empty_like(given["q"])
    buffers = {ports[name]: tensor for name, tensor in given.items()}
    for port, tensor, kind in ((out_port, out, fp8), *((port, scalar(0), f32) for port in peak_ports)):
        port.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride())).set_data_type(
            kind
        )
        buffers[port] = tensor
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(max(1, graph.get_workspace_size()), dtype=torch.uint8, device=device)

    def call() -> Tensor:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(buffers, workspace, handle=handle)
        return out

    return Graph(Launcher(call, lambda codes: codes.float() * given["descale_v"]))
