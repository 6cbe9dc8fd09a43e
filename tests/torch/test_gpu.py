"""The module on a GPU. `python3 tests/torch/test_gpu.py` runs it where there is no pytest."""

import ctypes
import statistics
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import torch
from support import random_qkv, same_bits, sample_layers

# isort: split
# support has put the package on the path.
from vea_torch import UnsupportedError, abi, attention, bench, library, variants

SPIN_CYCLES = 200_000_000  # keeps a stream busy for about a tenth of a second


def on_gpu(*shapes, dtype=torch.bfloat16):
    return random_qkv(*shapes, dtype=dtype, device="cuda")


def median_call_us(call, count):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    call()
    for event in events:
        event.record()
        call()
    torch.cuda.synchronize()
    return statistics.median(1000 * events[i].elapsed_time(events[i + 1]) for i in range(count))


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

    def test_a_cuda_graph_replays_it_on_new_values(self):
        for variant in variants():
            tensors, graph = on_gpu((2, 4, 300, 64)), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = attention(*tensors, is_causal=True, variant=variant)
                with self.assertRaisesRegex(UnsupportedError, "while a graph is captured"):
                    attention(*tensors, tensors[0][0, 0, :, :1])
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

    def test_a_call_costs_at_most_5_percent_over_the_benchmark(self):
        tensors, ratios = on_gpu((4, 32, 8192, 128)), []
        for _ in range(11):  # by turns, since at the power limit the clock dips about once a second
            benched = bench(*tensors, with_quantization=True, samples=20).median_us
            ratios.append(median_call_us(lambda: attention(*tensors), 20) / benched)
        self.assertLess(bench(*tensors, samples=10).median_us, benched)

        small, start = on_gpu((1, 1, 64, 64)), time.perf_counter()
        for _ in range(100):
            attention(*small)
        host_us = (time.perf_counter() - start) * 1e4
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"\nat length 8192: bench {benched:.0f} us, calls / bench {ratio}; host {host_us:.0f} us")
        self.assertLessEqual(statistics.median(ratios), 1.05)


def new_core_tensor():
    tensor, device, shape = abi.Tensor(), abi.Device(abi.CUDA, 0), (ctypes.c_int64 * 1)(1 << 22)
    library.check(library.core().vea_tensor_new(abi.F32, device, 1, shape, ctypes.byref(tensor)))
    return tensor


def is_allocated(address):
    base, query = ctypes.c_uint64(), ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return query(ctypes.byref(base), None, ctypes.c_uint64(address)) == 0 and base.value == address


def release(tensor):
    library.core().vea_tensor_release(ctypes.byref(tensor))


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
        release(tensor)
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
        address = tensor.data
        with torch.cuda.graph(graph):
            count += 1
            before = is_allocated(address)
            release(tensor)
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
