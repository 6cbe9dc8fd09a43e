"""The module on a GPU. `python3 tests/torch/test_gpu.py` runs it where there is no pytest."""

import ctypes
import math
import os
import unittest
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
from blocks import Block, Stack
from drawn import draw, lse_difference
from support import random_qkv, rel_l1, same_bits, sample_layers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

# isort: split
# support has put the package on the path.
from vea_torch import KeptKV, Quantizer, UnsupportedError, attention, bench, swap, variants
from vea_torch._core import check, ffi, lib
from vea_torch.dispatch import auto, trial
from vea_torch.flash import flash_attn_varlen_func

HOPPERS = ("hopper", "hopper_qk16")
SPIN_CYCLES = 200_000_000  # keeps a stream busy for about a tenth of a second


def on_gpu(*shapes, dtype=torch.bfloat16):
    return random_qkv(*shapes, dtype=dtype, device="cuda")


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class OnTheGpu(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)

    def assert_bits_of_the_model(self, tensors, **arguments):
        if torch.cuda.get_device_capability() != (9, 0):
            self.skipTest("the models give the bits of Hopper")
        for variant in variants():
            with self.subTest(variant=variant, shape=tensors[0].shape, dtype=tensors[0].dtype):
                got = attention(*(x.cuda() for x in tensors), variant=variant, **arguments)
                want = attention(*(x.cpu() for x in tensors), variant=variant, **arguments)
                self.assertTrue(got.is_cuda and want.isfinite().all() and same_bits(got, want))

    def test_the_recorded_sample_gives_the_bits_of_the_model(self):
        for tensors in sample_layers():
            self.assert_bits_of_the_model(tensors, is_causal=True, enable_gqa=True)

    def test_views_dtypes_and_padding_give_the_bits_of_the_model(self):
        padding = torch.arange(150) < torch.tensor([150, 77])[:, None, None, None]
        for dtype in (torch.float16, torch.float32):
            fused = torch.randn(2, 150, 3, 2, 73, dtype=dtype, device="cuda")[..., 1:]
            self.assert_bits_of_the_model([x.transpose(1, 2) for x in fused.unbind(2)], attn_mask=padding)

    def test_runs_on_the_current_stream_without_waiting(self):
        q, k, v = on_gpu((1, 4, 300, 128))
        want, late_q, stream = attention(q, k, v), torch.zeros_like(q), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            attention(q, k, v)  # fills this stream's pool of memory
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SPIN_CYCLES)
            late_q.copy_(q)
            got = attention(late_q, k, v)
        self.assertFalse(stream.query())
        stream.synchronize()
        self.assertTrue(same_bits(got, want))

    def test_attention_beside_its_quantizer_repeats_on_two_streams(self):
        if torch.cuda.get_device_capability() != (9, 0):
            self.skipTest("only Hopper runs the two side by side")
        streams = [torch.cuda.Stream() for _ in range(2)]
        inputs = [on_gpu((4, 32, 1024, 128)) for _ in range(3)]  # an odd count: no call finds its own codes
        for variant in HOPPERS:
            with mock.patch.dict(os.environ, VEA_QUANTIZER_SMS="0"):
                wanted = [attention(*x, is_causal=True, variant=variant) for x in inputs]
            for count in ("", "1", "100"):
                torch.cuda.synchronize()
                got = []
                with mock.patch.dict(os.environ, VEA_QUANTIZER_SMS=count):
                    for call in range(60):
                        with torch.cuda.stream(streams[call % 2]):
                            got.append(attention(*inputs[call % 3], is_causal=True, variant=variant))
                torch.cuda.synchronize()
                for call, out in enumerate(got):
                    self.assertTrue(torch.equal(out, wanted[call % 3]), (variant, count, call))

    def test_a_cuda_graph_replays_it_on_new_values(self):
        for variant in variants():
            tensors, graph = on_gpu((2, 4, 300, 64)), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = attention(*tensors, is_causal=True, variant=variant)
                with self.assertRaisesRegex(UnsupportedError, "while a graph is captured"):
                    attention(*tensors, tensors[0][0, 0, :, :1], variant="pipelined")
            for _ in range(2):
                for tensor in tensors:
                    tensor.normal_()
                graph.replay()
                self.assertTrue(same_bits(out, attention(*tensors, is_causal=True, variant=variant)), variant)

    def test_torch_compile_takes_it_as_one_graph(self):
        def block(q, k, v):
            return attention(*[x.transpose(1, 2) for x in (q, k, v)], is_causal=True).transpose(1, 2)

        tensors = on_gpu((2, 300, 4, 64))
        compiled = torch.compile(block, fullgraph=True, options={"compile_threads": 1})
        self.assertTrue(same_bits(compiled(*tensors), block(*tensors)))

    def test_bench_times_the_kernel_and_the_whole_call(self):
        tensors = on_gpu((1, 4, 1024, 128))
        for variant in variants():
            for whole in (False, True):
                timing = bench(*tensors, variant=variant, with_quantization=whole, samples=5)
                self.assertEqual(5, timing.samples)
                self.assertAlmostEqual(1, 1e6 * timing.tops * timing.median_us / (4 * 4 * 1024**2 * 128), 2)


def moved(keywords):
    return {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in keywords.items()}


@unittest.skipUnless(
    torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0), "needs Hopper"
)
class OnHopper(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        torch.compiler.reset()
        self.enterContext(torch.no_grad())
        # So that no test rests on a timing.
        self.timing_is_possible = self.enterContext(
            mock.patch.object(trial, "is_possible", wraps=trial.is_possible)
        )
        self.timing_is_possible.return_value = False

    def test_any_keywords_give_the_bits_of_the_model(self):
        for seed in range(60):
            tensors, keywords = draw(seed, (torch.bfloat16, torch.float16, torch.float32)[seed % 3])
            keywords |= {"splits": (None, "auto", 2, 1)[seed % 4], "return_lse": seed % 5 < 2}
            for variant, options in (
                *((name, {}) for name in HOPPERS),
                ("hopper", {"balance": True, "rotate": True}),
            ):
                with self.subTest(seed=seed, variant=variant, options=options, keywords=list(keywords)):
                    settings = {"variant": variant, "quantizer": Quantizer(**options)}
                    want = attention(*tensors, **keywords, **settings)
                    got = attention(*(x.cuda() for x in tensors), **moved(keywords), **settings)
                    if keywords["return_lse"]:  # the GPU's logarithm may differ in its last bits
                        self.assertLess(lse_difference(got[1].cpu(), want[1]), 1e-5)
                        got, want = got[0], want[0]
                    self.assertTrue(same_bits(got, want))

    def test_a_call_that_is_all_for_fp32_gives_the_bits_of_the_model(self):
        for seed in range(40):
            (q, k, v), keywords = draw(seed, (torch.bfloat16, torch.float16, torch.float32)[seed % 3])
            tensors = q, k, v[..., :8]
            keywords |= {"variant": HOPPERS[seed % 2], "splits": (None, 2, "auto")[seed % 7 % 3]}
            want, want_lse = attention(*tensors, **keywords, return_lse=True)
            got, lse = attention(*(x.cuda() for x in tensors), **moved(keywords), return_lse=True)
            self.assertTrue(same_bits(got, want) and lse_difference(lse.cpu(), want_lse) < 1e-5, seed)
        for queries, keys in ((1, 200), (15, 700), (16, 200), (100, 2), (100, 3)):
            tensors = random_qkv((2, 4, queries, 64), (2, 2, keys, 64), dtype=torch.bfloat16)
            got = attention(*(x.cuda() for x in tensors), enable_gqa=True)
            self.assertTrue(same_bits(got, attention(*tensors, enable_gqa=True)), (queries, keys))

    def test_masks_need_no_wait_and_a_graph_replays_new_ones(self):
        tensors, key = on_gpu((2, 4, 300, 64)), torch.arange(300, device="cuda")
        for variant in HOPPERS:
            for hide in (
                lambda seen: seen,
                lambda seen: (~seen).bfloat16() * -1e9,
                lambda seen: ~seen * -1e4,
            ):
                mask, graph = hide(key <= key[:, None]), torch.cuda.CUDAGraph()
                with swap(variant):
                    pytorch_attention(*tensors, mask)
                    with torch.cuda.graph(graph):
                        out = pytorch_attention(*tensors, mask)
                for first_key in (0, 140):
                    mask.copy_(hide((key <= key[:, None].clamp(min=first_key)) & (key >= first_key)))
                    graph.replay()
                    want = attention(*(x.cpu() for x in (*tensors, mask)), variant=variant)
                    self.assertTrue(same_bits(out, want), (variant, mask.dtype, first_key))

    def test_a_float_mask_hides_keys_as_on_the_cpu_and_is_not_copied(self):
        q, k, v = random_qkv((2, 2, 150, 64), (2, 2, 520, 64), dtype=torch.bfloat16)
        k[0, :, 400:] = v[0, :, 400:] = torch.nan
        for dtype, rows, keys in (
            (torch.bfloat16, 150, 520),
            (torch.float16, 150, 517),
            (torch.float32, 150, 520),
            (torch.bfloat16, 3, 200),  # which the guard gives to FP32
        ):
            for hiding in (torch.finfo(dtype).min, max(-1e9, torch.finfo(dtype).min)):
                bias = torch.randn(2, 1, rows, keys).to(dtype)
                bias[:, :, :, -120:] = bias[1, :, 2] = hiding  # the second keeps no key, and so hides none
                tensors = q[:, :, :rows], k[:, :, -keys:], v[:, :, -keys:], bias
                for variant in HOPPERS:
                    got, want = (
                        attention(*(x.cuda() for x in tensors), variant=variant),
                        attention(*tensors, variant=variant),
                    )
                    self.assertTrue(
                        want.isfinite().all() and same_bits(got, want), (dtype, rows, hiding, variant)
                    )
        tensors, bias = (
            on_gpu((1, 4, 2048, 64)),
            torch.randn(1, 4, 2048, 2048, dtype=torch.bfloat16, device="cuda"),
        )
        torch.cuda.reset_peak_memory_stats()
        attention(*tensors, bias)
        self.assertLess(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), bias.nbytes / 2)

    def test_bad_lengths_make_nan_of_their_sequence_and_bad_offsets_of_all(self):
        def spoiled(tensors, **keywords):
            out, lse = attention(*tensors, **moved(keywords), return_lse=True)
            self.assertTrue(torch.equal(out.isnan(), lse.isnan()[..., None].expand_as(out)))
            return lse.isnan().float().mean((1, 2)).tolist()

        batch, right = on_gpu((3, 2, 300, 64)), torch.tensor([0, 100, 200, 300])
        for variant in variants():
            self.assertEqual([1, 0, 1], spoiled(batch, variant=variant, kv_lens=torch.tensor([301, 300, -1])))
        lengths = torch.tensor([0, 2**40, 9])
        self.assertEqual([0, 1, 0], spoiled(batch, q_lens=lengths, splits=2, out_dtype=torch.float32))
        packed = [x[:1] for x in batch]
        self.assertEqual([0], spoiled(packed, cu_seqlens_q=right, cu_seqlens_k=right))
        for wrong in map(torch.tensor, ([0, 200, 100, 300], [0, 100, 200, 301], [5, 100, 200, 300])):
            self.assertEqual([1], spoiled(packed, cu_seqlens_q=right, cu_seqlens_k=wrong))
            self.assertEqual([1], spoiled(packed, cu_seqlens_q=wrong, cu_seqlens_k=right))

    def test_flash_takes_buffers_with_gaps_in_a_graph(self):
        tensors, offsets = on_gpu((400, 4, 64)), torch.tensor([3, 150, 333], device="cuda")
        for used in (None, torch.tensor([100, 183], device="cuda")):
            arguments, graph = (*tensors, offsets, offsets, 183, 183, None, used), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                got = flash_attn_varlen_func(*arguments, causal=True)
            graph.replay()
            on_cpu = [x.cpu() if isinstance(x, torch.Tensor) else x for x in arguments]
            self.assertTrue(same_bits(got, flash_attn_varlen_func(*on_cpu, causal=True)))

    def test_kept_keys_give_the_bits_of_a_whole_call(self):
        q, k, v = on_gpu((2, 4, 300, 128), (2, 2, 700, 128))
        for variant in (*HOPPERS, "pipelined"):
            for lengths in (None, [700, 333]):
                got = KeptKV(k, v, variant=variant, kv_lens=lengths).attention(q)
                want = attention(q, k, v, enable_gqa=True, variant=variant, kv_lens=lengths)
                self.assertTrue(same_bits(got, want), (variant, lengths))

    def test_a_nan_in_a_hidden_kept_key_stays_hidden_whichever_takes_the_call(self):
        q, k, v = on_gpu((2, 4, 20, 64), (2, 4, 90, 64))
        is_text = torch.arange(90, device="cuda").expand(2, -1) < 70
        want = pytorch_attention(q, k[:, :, :70], v[:, :, :70])
        k[:, :, 70:] = v[:, :, 70:] = torch.nan
        auto.report.clear()
        for got in (
            KeptKV(k, v, key_mask=is_text).attention(q),
            KeptKV(k, v, kv_lens=[70, 70]).attention(q),
            KeptKV(k, v).attention(q, is_text[:, None, None]),
        ):
            self.assertLess(rel_l1(got, want), 0.05)
        self.assertGreater(auto.report.to_pytorch, 0)

    def test_swap_takes_a_causal_bias(self):
        tensors, bias = on_gpu((1, 4, 100, 64), (1, 4, 300, 64)), causal_lower_right(100, 300)
        with swap("hopper") as report:
            got = pytorch_attention(*tensors, bias)
        self.assertEqual(1, report.to_vea)
        self.assertLess(rel_l1(got, pytorch_attention(*tensors, bias)), 0.05)

    def test_auto_takes_a_large_call_and_leaves_a_small_one(self):
        large, small = on_gpu((1, 16, 8192, 128)), on_gpu((1, 4, 64, 128))
        want = attention(*large, splits="auto"), pytorch_attention(*small)

        def both():
            return attention(*large, variant="auto"), attention(*small, variant="auto")

        with swap("auto") as report:
            swapped = pytorch_attention(*large), pytorch_attention(*small)
        self.assertEqual((1, {auto.LITTLE_WORK: 1}), (report.to_vea, report.reasons))
        for got in (swapped, both(), torch.compile(both, fullgraph=True, backend="aot_eager")()):
            self.assertTrue(all(same_bits(*pair) for pair in zip(got, want, strict=True)))

    def test_auto_times_a_doubtful_call_once_and_then_repeats_its_bits_without_waiting(self):
        tensors, graph = on_gpu((3, 11, 1100, 128)), torch.cuda.CUDAGraph()
        self.timing_is_possible.return_value = mock.DEFAULT
        with mock.patch.object(trial, "microseconds", wraps=trial.microseconds) as timing:
            first = attention(*tensors, variant="auto")
            torch.cuda._sleep(SPIN_CYCLES)
            second = attention(*tensors, variant="auto")
            self.assertFalse(torch.cuda.current_stream().query())
            with torch.cuda.graph(graph):
                replayed = attention(*tensors, variant="auto")
                unseen = attention(*(x[:2] for x in tensors), variant="auto")
            with swap() as report:
                pytorch_attention(*tensors)
                pytorch_attention(*(x[:, :5] for x in tensors), dropout_p=0.5)
        graph.replay()
        self.assertEqual((2, 2), (timing.call_count, report.to_vea + report.to_pytorch))
        self.assertTrue(same_bits(first, second) and same_bits(first, replayed))
        self.assertLess(rel_l1(unseen, pytorch_attention(*tensors)[:2]), 0.05)

    def test_auto_looks_past_a_first_layer_that_needs_fp32(self):
        q, k, v = on_gpu((1, 13, 8192, 128))
        self.timing_is_possible.return_value = mock.DEFAULT
        flat, times = q * 1e-3, [[2500, 2500, 700], [450, 500, 700]]
        with mock.patch.object(trial, "microseconds", side_effect=times), swap() as report:
            got = [pytorch_attention(each, k, v) for each in (flat, q, q, flat)]
        self.assertEqual((4, {}), (report.to_vea, report.reasons))
        self.assertTrue(same_bits(got[0], got[3]) and same_bits(got[1], got[2]))

    def test_a_timing_outlives_a_way_that_lacks_memory(self):
        ways = [partial(torch.empty, size, device="cuda") for size in (1, 2**45)]
        possible, impossible = trial.microseconds(ways, torch.device("cuda", 0), 100)
        self.assertTrue(possible < impossible == math.inf)

    def test_with_no_variant_named_swap_takes_only_the_calls_that_gain(self):
        large, small = on_gpu((2, 16, 4096, 128)), on_gpu((1, 4, 64, 128))
        chunk = *on_gpu((1, 32, 512, 128), (1, 8, 32768, 128)), causal_lower_right(512, 32768)
        bias = torch.randn(1, 16, 4096, 4096, dtype=torch.bfloat16, device="cuda")
        calls = large, small, chunk, (*large, bias)
        want = [pytorch_attention(*call, enable_gqa=True) for call in calls]
        for variant, left in ((None, {auto.LITTLE_WORK: 1}), ("hopper", {})):
            with swap(variant) as report:
                got = [pytorch_attention(*call, enable_gqa=True) for call in calls]
            self.assertEqual((4 - len(left), left), (report.to_vea, report.reasons))
            self.assertTrue(all(rel_l1(*pair) < 0.05 for pair in zip(got, want, strict=True)))

    def test_a_model_in_cuda_graphs_follows_each_swap(self):
        model, x = Stack(Block(is_causal=True), Block()).cuda(), 3 * torch.randn(2, 3, 200, 32, device="cuda")
        compiled = torch.compile(
            model, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1}
        )
        own = model(x)
        for variant in HOPPERS:
            with swap(variant, skip=["layers.1"]) as report:
                want = model(x)
                got = [compiled(x).clone() for _ in range(3)][-1]
            self.assertGreater(report.to_vea, 1)
            self.assertLess(rel_l1(got, want), rel_l1(own, want) / 4)
        self.assertLess(rel_l1(compiled(x), own), 1e-5)


def new_core_tensor():
    tensor = ffi.new("vea_tensor *")
    check(lib.vea_tensor_new(lib.VEA_F32, (lib.VEA_CUDA, 0), 1, [1 << 22], tensor))
    return tensor


def is_allocated(address):
    base, query = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return query(ctypes.byref(base), None, ctypes.c_uint64(address)) == 0 and base.value == address


@unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
class TheCallersState(unittest.TestCase):
    def call_driver(self, name, *arguments):
        self.assertEqual(0, getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments), name)

    def current_context(self):
        context = ctypes.c_void_p()
        self.call_driver("cuCtxGetCurrent", ctypes.byref(context))
        return context.value

    def contexts_after_calls(self):
        tensor = new_core_tensor()
        after_new = self.current_context()
        lib.vea_tensor_release(tensor)
        return [after_new, self.current_context()]

    def test_a_thread_without_a_context_is_left_without(self):
        with ThreadPoolExecutor(1) as thread:
            self.assertEqual([None, None], thread.submit(self.contexts_after_calls).result())

    def test_a_context_of_the_callers_own_stays_current(self):
        own = ctypes.c_void_p()
        self.call_driver("cuInit", 0)
        self.call_driver("cuCtxCreate_v2", ctypes.byref(own), 0, 0)
        self.addCleanup(self.call_driver, "cuCtxDestroy_v2", own)
        self.assertEqual([own.value, own.value], self.contexts_after_calls())

    def test_releasing_a_tensor_frees_it_and_spoils_no_capture(self):
        count, graph, tensor = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), new_core_tensor()
        address = int(ffi.cast("uintptr_t", tensor.data))
        with torch.cuda.graph(graph):
            count += 1
            before = is_allocated(address)
            lib.vea_tensor_release(tensor)
            after = is_allocated(address)  # at once, since the graph may be given the same address
            count += 1
        graph.replay()
        self.assertEqual((True, False, 2), (before, after, count.item()))

    def test_timing_leaves_the_default_stream_to_other_threads(self):
        tensors, count, added = on_gpu((1, 1, 64, 64)), torch.zeros(1, device="cuda"), 0
        with ThreadPoolExecutor(1) as thread:
            timings = thread.submit(lambda: [bench(*tensors, samples=1, seconds=1e-3) for _ in range(20)])
            while not timings.done():
                count += 1
                added += 1
        self.assertTrue(all(timing.median_us > 0 for timing in timings.result()))
        self.assertEqual(added, count.item())


if __name__ == "__main__":
    unittest.main(verbosity=2)
