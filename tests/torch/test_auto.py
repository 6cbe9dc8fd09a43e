"""The choice of variant="auto". Tensors that only claim to be on a GPU stand in for real ones."""

import itertools
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
import vea_torch
from drawn import draw, exact
from support import random_qkv, rel_l1, same_bits
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from vea_torch.dispatch import auto, costs, trial, weighing
from vea_torch.problem.keywords import NO_KEYWORDS, Keywords
from vea_torch.problem.sdpa import Call
from vea_torch.problem.types import Request

UNNAMED = Request()
WAYS = weighing.Ways(lambda request: request.variant or "hopper", lambda: "pytorch")


@pytest.fixture
def choice(monkeypatch):
    """For a shape as batch, heads, KV heads, queries and keys. `mask` is a shape and a dtype."""
    monkeypatch.setattr(auto, "_support", lambda variant, _: (variant or "hopper", 256, "too large"))

    def choose(
        shape,
        causal=False,
        mask=None,
        size=128,
        dtype=torch.bfloat16,
        kernel="cudnn",
        request=UNNAMED,
        **keywords,
    ):
        monkeypatch.setattr(auto, "sdpa_kernel_name", lambda *_: kernel)
        batch, heads, kv_heads, queries, keys = shape
        with FakeTensorMode():
            q = torch.empty(batch, heads, queries, size, dtype=dtype, device="cuda")
            k = torch.empty(batch, kv_heads, keys, size, dtype=dtype, device="cuda")
            if isinstance(mask, tuple):
                mask = torch.empty(mask[0], dtype=mask[1], device="cuda")
        call = Call(q, k, k, mask, 0.0, causal)
        return auto.choose_for_call(call, Keywords(**keywords), request, WAYS)

    return choose


@pytest.fixture(params=[None, "hopper_qk16"])
def reason(request, choice):
    """Why that call is left, or None."""

    def reason_to_leave(*arguments, splits=None, **keywords):
        found = choice(*arguments, request=Request(request.param, splits=splits), **keywords)
        return found if isinstance(found, str) else None

    return reason_to_leave


def test_takes_long_rows_and_leaves_short_ones(reason):
    assert reason((1, 32, 8, 8192, 8192), causal=True) is None
    assert reason((1, 32, 8, 4096, 4096), causal=True) is None
    assert reason((1, 12, 12, 32760, 32760)) is None
    assert reason((1, 4, 4, 256, 256)) == auto.LITTLE_WORK
    assert reason((1, 32, 8, 512, 512), causal=True) == auto.SHAPE
    assert reason((64, 12, 12, 197, 197), size=64) == auto.SHAPE
    assert reason((64, 16, 16, 16384, 77)) == auto.SHAPE
    assert reason((32, 32, 8, 1, 8192)) == auto.ONE_QUERY
    assert reason((2, 16, 16, 4096, 4096), size=512) == "too large"
    assert (
        reason((2, 16, 16, 8192, 8192), size=8) == reason((256, 64, 8, 4, 256), kernel="flash") == auto.SHAPE
    )


def test_takes_int8_only_where_it_gains_and_never_changes_what_was_asked_for(choice):
    video, drafts = (1, 12, 12, 32760, 32760), (1, 32, 8, 16, 32768)
    assert choice(video).variant is None
    assert choice(drafts).variant == "hopper_qk16"
    for request in (Request("hopper"), Request(quantizer=vea_torch.Quantizer(rotate=True))):
        assert choice(drafts, request=request) == auto.for_speed(request)


def test_takes_masks_and_16_bit_biases_and_leaves_an_f32_bias(reason):
    shape = 2, 16, 16, 4096, 4096
    for mask in ((1, 16, 4096, 4096), (4096, 4096), (2, 1, 1, 4096)):
        assert reason(shape, mask=(mask, torch.bfloat16)) is None
        assert reason(shape, mask=(mask, torch.float32)) == auto.BIAS
    for dtype in (torch.bfloat16, torch.float32):  # a bias that nothing shares
        assert reason(shape, mask=((2, 16, 4096, 4096), dtype)) == auto.BIAS
    assert reason(shape, mask=((2, 1, 1, 4096), torch.bool)) is None
    assert reason(shape, mask=((2, 1, 4096, 4096), torch.bool)) is None


def test_knows_what_pytorch_would_run(reason):
    assert reason((1, 32, 8, 512, 32768), mask=causal_lower_right(512, 32768)) is None
    assert reason((16, 16, 16, 512, 512)) == auto.SHAPE
    assert reason((16, 16, 16, 512, 512), kernel="math") is None
    assert reason((16, 16, 16, 512, 512), dtype=torch.float32, kernel="efficient") is None
    assert reason((1, 4, 4, 64, 64), softcap=30.0) is None
    assert reason((1, 32, 8, 1024, 1024), window=(127, 0)) is None


def test_counts_on_splits_only_where_they_are_allowed(reason):
    shape, mask = (1, 8, 1, 16, 32768), causal_lower_right(16, 32768)
    assert reason(shape) is None
    assert reason(shape, mask=mask, splits=1) == auto.SHAPE


@pytest.fixture
def timed_as(monkeypatch):
    """Sets the times that a timing finds, in a new process as it were. Gives a list that counts timings."""
    monkeypatch.setattr(auto, "is_ordinary", lambda *_: True)
    monkeypatch.setattr(trial, "is_capturing", lambda _: False)

    def set_times(**times):
        def microseconds(ways, *_):
            timings.append([way() for way in ways])
            return [times[name] for name in timings[-1]]

        timings = []
        monkeypatch.setattr(trial, "microseconds", microseconds)
        for module in (auto, weighing):
            monkeypatch.setattr(module, "_choices", {})
        monkeypatch.setattr(weighing, "_surprises", Counter())
        return timings

    return set_times


TAKEN, LEFT = (2, 16, 16, 4096, 4096), (16, 16, 16, 512, 512)  # by the estimates


@pytest.mark.parametrize("shape", [TAKEN, LEFT])
@pytest.mark.parametrize(
    ("hopper", "hopper_qk16", "outcome"),
    [
        (800, 900, None),
        (800, 820, "hopper_qk16"),
        (970, 970, "hopper_qk16"),
        (990, 990, auto.SHAPE),
        (930, 1010, None),
        (950, 1030, auto.SHAPE),  # which would lose on large logits
        (900, 1080, None),  # which gains too much to leave
    ],
)
def test_a_timing_decides_whatever_the_estimates_say(choice, timed_as, shape, hopper, hopper_qk16, outcome):
    timed_as(hopper=hopper, hopper_qk16=hopper_qk16, pytorch=1000)
    *_, found = (choice(shape) for _ in range(weighing.MOST_SURPRISES))
    assert (found if isinstance(found, str) else found.variant) == outcome


@pytest.mark.parametrize(
    ("shape", "size"), [((16, 64, 8, 64, 64), 64), ((1, 28, 4, 597, 597), 64), ((1, 32, 8, 4, 16384), 128)]
)
def test_short_calls_and_few_queries_are_taken_for_a_small_gain(choice, timed_as, shape, size):
    timed_as(hopper=17, hopper_qk16=17, pytorch=18)
    assert choice(shape, size=size).variant == "hopper_qk16"


def test_a_first_layer_that_needs_fp32_does_not_decide_for_the_others(choice, timed_as, monkeypatch):
    timed_as()
    timing = Mock(side_effect=[[1500, 1500, 450], [340, 340, 450]])
    monkeypatch.setattr(trial, "microseconds", timing)
    layers = [choice(TAKEN) for _ in range(5)]
    assert layers == [auto.for_speed(UNNAMED)] * 5 and timing.call_count == 2


@pytest.mark.parametrize("is_captured", [False, True])
def test_calls_that_all_need_fp32_are_left(choice, timed_as, monkeypatch, is_captured):
    timings = timed_as(hopper=1500, hopper_qk16=1500, pytorch=450)
    choice(TAKEN)
    monkeypatch.setattr(trial, "is_capturing", lambda _: is_captured)
    assert [choice(TAKEN) for _ in range(5)][0 if is_captured else 1 :] == [auto.SHAPE] * (4 + is_captured)
    assert len(timings) == (1 if is_captured else weighing.MOST_SURPRISES)


def test_a_gain_that_a_cuda_graph_would_undo_is_left(choice, timed_as):
    timed_as(hopper=97, hopper_qk16=97, pytorch=100)
    assert choice((1, 32, 8, 4, 4096), kernel="cudnn") != auto.SHAPE
    assert choice((1, 32, 8, 4, 2048), kernel="math") == auto.SHAPE  # whose many launches a graph speeds up


def test_a_clear_loser_is_not_timed(choice, timed_as):
    timings = timed_as(hopper=50, hopper_qk16=50, pytorch=100)
    assert choice(TAKEN, mask=((2, 16, 4096, 4096), torch.float32)) == auto.BIAS and not timings
    assert choice(LEFT, kernel="math").splits == "auto" and timings == [["hopper", "hopper_qk16"]]


def test_similar_shapes_share_a_timing(choice, timed_as):
    timings = timed_as(hopper=50, hopper_qk16=50, pytorch=100)
    assert {choice((16, 16, 16, rows, rows)).variant for rows in range(481, 513)} == {"hopper_qk16"}
    assert len(timings) == 1
    choice((16, 16, 16, 513, 513))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        choice(LEFT)
    assert len(timings) == 3
    for rows in range(488, 513, 8):
        choice((16, 16, 16, rows, rows), mask=((16, 1, rows, rows), torch.bool))
    assert len(timings) == 4


def test_a_shape_that_takes_pytorch_a_second_wave_of_jobs_has_a_timing_of_its_own(choice, timed_as):
    timings = timed_as(hopper=50, hopper_qk16=50, pytorch=100)
    for rows, count in ((8200, 1), (66 * 128, 1), (66 * 128 + 1, 2), (8700, 2)):
        choice((1, 2, 2, rows, rows))
        assert len(timings) == count


@pytest.mark.parametrize(
    ("samples", "count"), [([10, 10.1, 10], 3), ([30, 30, 10] + [10] * 99, 15), ([5, 10, 15] * 99, 15)]
)
def test_unsteady_samples_bring_more_for_a_while_and_their_median_counts(monkeypatch, samples, count):
    stop, clock = Mock(), itertools.count(0, trial.PATIENCE_SECONDS / 4.5)
    start = Mock(elapsed_time=Mock(side_effect=[each / 1e3 for each in samples]))
    monkeypatch.setattr(trial, "_queue_sample", lambda *_: (start, stop))
    monkeypatch.setattr(trial, "time", Mock(monotonic=clock.__next__))
    assert trial.microseconds([Mock()], -1, trial.SAMPLE_MICROSECONDS) == [pytest.approx(10)]
    assert stop.synchronize.call_count == count


@pytest.mark.parametrize("obstacle", ["a capture", "determinism", "a recording"])
def test_where_no_timing_is_possible_the_estimates_choose_for_good(choice, timed_as, monkeypatch, obstacle):
    timings = timed_as(hopper=50, hopper_qk16=50, pytorch=100)
    owner, name = {
        "a capture": (trial, "is_capturing"),
        "determinism": (torch, "are_deterministic_algorithms_enabled"),
        "a recording": (trial, "is_key_on"),
    }[obstacle]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: True)
        assert choice(LEFT) == auto.SHAPE
    assert choice((16, 16, 16, 511, 511)) == auto.SHAPE and not timings


def test_a_compiled_choice_keeps_its_shapes_dynamic():
    graphs = []

    def choose(q, k):
        problem = auto.unchecked_problem(Call(q, k, k, is_causal=True), NO_KEYWORDS)
        contest = weighing.Contest(costs.describe_work(problem, False), Request("hopper"), "hopper", "cudnn")
        is_left = weighing.by_estimates(contest) is None
        return q.new_ones(1) * is_left

    compiled = torch.compile(
        choose, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    tensors = [torch.zeros(2, 32, 1, 128).expand(-1, -1, rows, -1) for rows in (8000, 9000, 10000, 300)]
    assert [compiled(x, x[:, :8]).item() for x in tensors] == [0, 0, 0, 1] and len(graphs) == 2


def test_auto_is_pytorch_on_the_cpu_and_counts_its_calls():
    tensors = random_qkv((2, 4, 40, 32), (2, 4, 70, 32))
    vea_torch.auto_report.clear()
    got = vea_torch.attention(*tensors, is_causal=True, variant="auto")
    assert same_bits(got, pytorch_attention(*tensors, is_causal=True))
    got = vea_torch.attention(*tensors, window=(-1, 0), variant="auto")
    assert rel_l1(got, pytorch_attention(*tensors, torch.ones(40, 70).tril(30).bool())) < 1e-6
    assert (vea_torch.auto_report.to_vea, vea_torch.auto_report.reasons) == (0, {auto.ON_CPU: 2})


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_what_pytorch_computes_is_not_spoiled_by_nan_past_a_length(softcap):
    q, k, v = torch.randn(3, 2, 2, 20, 16)
    settings = {"kv_lens": [20, 7], "q_lens": [11, 20], "softcap": softcap, "variant": "auto"}
    want = vea_torch.attention(q, k, v, **settings)
    q[0, :, 11:] = k[1, :, 7:] = v[1, :, 7:] = torch.nan
    assert same_bits(vea_torch.attention(q, k, v, **settings), want)
    assert want.isfinite().all()


def test_with_a_keyword_of_veas_a_nan_reaches_only_the_rows_that_see_it():
    checked = 0
    for seed in range(25):
        (q, k, v), keywords = draw(seed)
        if keywords.keys() <= {"enable_gqa", "is_causal", "attn_mask"}:
            continue
        marks = torch.zeros_like(v)
        marks[-1, -1, -20] = 1
        sees_it = exact(q, k, marks, **keywords)[0] > 0
        want = vea_torch.attention(q, k, v, **keywords, variant="auto").masked_fill(sees_it, torch.nan)
        (k, v)[seed % 2][-1, -1, -20, 3] = torch.nan
        got = vea_torch.attention(q, k, v, **keywords, variant="auto")
        torch.testing.assert_close(got, want, equal_nan=True, msg=f"seed {seed}")
        checked += bool(sees_it.any())
    assert checked > 10
