"""A block of swap or record in a generator, and with work on other threads."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import vea_torch
from blocks import Block
from support import same_bits
from torch import nn


def on_a_new_thread(function, *arguments):
    results = []
    thread = threading.Thread(target=lambda: results.append(torch.no_grad()(function)(*arguments)))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_swap_in_a_generator_lasts_past_each_yield(mode, x):
    model = Block()

    @mode()
    def steps():
        with vea_torch.swap() as report, vea_torch.record() as recording:
            for _ in range(3):
                yield model(x), report, recording

    own = model(x)
    outputs, reports, recordings = zip(*steps(), strict=True)
    assert reports[0].to_vea == len(recordings[0].calls) == 3
    assert same_bits(outputs[0], outputs[2]) and not same_bits(outputs[2], own) and same_bits(model(x), own)


def test_a_generator_that_moves_to_another_thread_says_so_and_leaves_nothing_behind(x):
    model = Block()

    def steps():
        with vea_torch.swap():
            yield model(x)
            yield model(x)

    own, running = model(x), steps()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, running).result()
        with pytest.raises(RuntimeError, match="began on another thread"):
            list(running)
        assert same_bits(pool.submit(torch.no_grad()(model), x).result(), own)


def test_work_that_a_block_hands_to_other_threads_is_swapped_until_the_block_ends(x):
    run = torch.no_grad()(Block().forward)
    own = run(x)
    with ThreadPoolExecutor(1) as pool:
        with vea_torch.swap() as report:
            want = run(x)
            assert same_bits(on_a_new_thread(on_a_new_thread, run, x), want)
            assert same_bits(pool.submit(run, x).result(), want)
            assert same_bits(asyncio.run(asyncio.to_thread(run, x)), want)
            late_results = []
            late = threading.Thread(target=lambda: (has_ended.wait(60), late_results.append(run(x))))
            has_ended = threading.Event()
            late.start()
        has_ended.set()
        late.join()
        assert same_bits(pool.submit(run, x).result(), own) and same_bits(late_results[0], own)
    assert report.to_vea == 4 and not same_bits(want, own)


def test_a_thread_that_ran_before_the_block_is_left_alone_and_the_warning_says_so(x):
    run, requests, results = torch.no_grad()(Block().forward), queue.Queue(), queue.Queue()
    threading.Thread(target=lambda: results.put(run(requests.get(timeout=60)))).start()
    with pytest.warns(match="running before the block"), vea_torch.swap():
        requests.put(x)
        got = results.get(timeout=60)
    assert same_bits(got, run(x))


def test_threads_that_share_a_block_count_their_layers_apart(x):
    in_step = threading.Barrier(2, timeout=60)

    class Wait(nn.Module):
        def forward(self, x):
            in_step.wait()
            return x

    shared = Block()
    run = torch.no_grad()(nn.Sequential(shared, Wait(), shared, Wait(), shared))
    with vea_torch.swap(skip=[1]) as report, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, (x, x))
    assert (report.to_vea, report.to_pytorch) == (4, 2) and same_bits(first, second)


def test_swap_reaches_each_token_of_generate_batch():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()
    cache = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)

    def calls(tokens):
        settings = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
        with vea_torch.swap() as report:
            model.generate_batch([[5, 6, 7]], settings, cache, progress_bar=False)
        assert report.to_pytorch == 0
        return report.to_vea

    assert calls(5) - calls(2) == 2 * 3
