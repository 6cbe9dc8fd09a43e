"""Python functions and .cu files as variants, and vea_torch.check."""

import ctypes
import faulthandler
import shutil
from pathlib import Path

import pytest
import torch
import vea_torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

KERNELS = Path(__file__).parents[1] / "check/python/kernels.py"
QUICK = {"groups": ["heads", "strides"], "save": False, "device": "cpu"}


def operands(heads=2, queries=40, keys=70):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, heads, queries, 32), (2, 2, keys, 32), (2, 2, keys, 32)]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_check_passes_a_closure_and_describes_its_bug():
    def kernel(bug):
        def attention(q, k, v):
            return sdpa(q, k[:1].expand_as(k) if bug else k, v)

        return attention

    right, wrong = vea_torch.check(kernel(False), bits=16, **QUICK), vea_torch.check(kernel(True), **QUICK)
    assert right.ok and right, right
    assert "it has no keyword `enable_gqa`" in str(right)
    assert not wrong.ok and not wrong
    assert wrong.failure["when"] == "from the second batch entry on"


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU a closure runs in the caller's process")
def test_check_outlives_a_crash():
    def crashing(q, k, v):
        faulthandler.disable()  # in the child, or pytest's would print a fatal error into a good run's log
        return ctypes.string_at(0) if q.size(0) == 3 else sdpa(q, k, v)

    result = vea_torch.check(crashing, **QUICK)
    assert result.counts["fault"] == 1 and result.counts["passed"] > 5, result


def test_check_takes_a_paged_closure():
    def first_page(q, k_cache, v_cache, cache_seqlens, block_table):
        k, v = (x[block_table[:, 0].long()].transpose(1, 2) for x in (k_cache, v_cache))
        return sdpa(q.transpose(1, 2), k, v).transpose(1, 2)

    result = vea_torch.check(first_page, page_sizes=(64,), groups=["stale"], save=False, device="cpu")
    assert result.verdict == "failed" and result.failure["shape"]["page_size"] == 64, result


def test_check_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="`out` is NoneType"):
        vea_torch.check(lambda q, k, v: None, **QUICK)
    with pytest.raises(ValueError, match="bits must be 2, 3, 4, 8 or 16"):
        vea_torch.check(sdpa, bits=5)
    with pytest.raises(TypeError, match="not int"):
        vea_torch.check(3)


def test_vea_torch_attention_passes_the_check_with_every_keyword():
    result = vea_torch.check(vea_torch.attention, groups=["fields", "relations"], save=False)
    assert result.ok and result.counts["passed"] > 30, result


def test_swap_gives_a_function_the_calls_whose_keywords_it_names():
    calls = []

    def attention(q, k, v, is_causal=False):
        calls.append(is_causal)
        return 2 * sdpa(q, k, v, is_causal=is_causal)

    q, k, v = operands()
    with vea_torch.swap(variant=attention) as report:
        taken = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        left = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)
    assert calls == [True] and "no keyword `scale`" in str(report)
    torch.testing.assert_close(taken, 2 * sdpa(q, k, v, is_causal=True))
    torch.testing.assert_close(left, sdpa(q, k, v, scale=0.5))


def test_a_file_gets_masks_with_their_meaning():
    q, k, v = operands(heads=4)
    mask = torch.rand(2, 1, 40, 70, generator=torch.Generator().manual_seed(1)) > 0.3
    ahead = torch.arange(70) - torch.arange(40)[:, None]
    out = vea_torch.attention(q, k, v, mask, enable_gqa=True, window=(20, 3), variant=f"{KERNELS}:full")
    torch.testing.assert_close(out, sdpa(q, k, v, mask & (ahead >= 10) & (ahead <= 33), enable_gqa=True))
    with pytest.raises(ValueError, match="has no function 'other'"):
        vea_torch.attention(q, q, q, variant=f"{KERNELS}:other")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_cuda_file_is_a_variant(tmp_path, monkeypatch):
    monkeypatch.setenv("VEA_CACHE", str(tmp_path))
    source = tmp_path / "it's mine.cu"
    if device := "cuda" if torch.cuda.is_available() else None:
        shutil.copy(Path(__file__).parents[2] / "experiments/kernels/persistent.cu", source)
    else:
        source.write_text('#include "contract.h"\nextern "C" __global__ void k(const vea_launch launch) {}\n')
    q, k, v = (x.to(device) for x in operands())
    assert torch.equal(
        vea_torch.attention(q, k, v, variant=source), vea_torch.attention(q, k, v, variant="reference")
    )
    with pytest.raises(vea_torch.UnsupportedError, match="does not take softcap"):
        vea_torch.attention(q, k, v, variant=source, softcap=3.0)
