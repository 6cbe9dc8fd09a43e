"""With attn_implementation="vea", each text architecture gives eager's result or is refused at load.

By default this tries those that are known to be hard, and a seeded share of the others. VEA_EVERY_MODEL=1
tries all, in about two minutes.
"""

import os
import random
import warnings

import pytest
import torch
import vea_torch
from support import rel_l1
from vea_torch.backends import fallback
from vea_torch.problem.types import Backend

pytest.importorskip("transformers")
import every_model

HARD = {
    "compute attention themselves": "bloom xglm trocr mvp gpt_neox_japanese led",
    "do so in an encoder": "mpnet rembert convbert roformer luke",
    "do so in one half": "nllb-moe pegasus_x bigbird_pegasus",
    "read or make the mask": "mpt deepseek_v4 gemma4_text doge t5gemma2",
    "pass keywords of their own": "minimax_m3_vl_text inkling2_text deepseek_v32",
}
HARD_NAMES = {name for names in HARD.values() for name in names.split()}
# Eager lets a padded row attend to all keys, the later ones too, and these models carry that into the text.
UNLIKE_EAGER_UNDER_SDPA = {"recurrent_gemma", "kolibri1_1"}
SHARE, BOUND = 20, 1e-4


def chosen():
    if os.environ.get("VEA_EVERY_MODEL"):
        return every_model.NAMES
    return sorted(
        HARD_NAMES & set(every_model.NAMES) | set(random.Random(0).sample(every_model.NAMES, SHARE))
    )


class Unrounded(Backend):
    """Computes the problem that a kernel would get, so that only a wrong problem shows."""

    def attend(self, problem, request):
        return fallback.run(problem, request)


def uses(model):
    """Each gives the model's results for the tokens that are text."""
    tokens = torch.randint(3, every_model.VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))
    everything = torch.ones_like(tokens, dtype=torch.bool)
    on_the_left = torch.arange(24) >= torch.tensor([[0], [9]])

    def forward(model, is_text):
        arguments = {"input_ids": tokens.where(is_text, 1), "attention_mask": is_text.long()}
        if model.config.is_encoder_decoder:
            return model(**arguments, decoder_input_ids=tokens[:, :11], use_cache=False)[0]
        out = model(**arguments)[0]
        return out[is_text] if out.shape[:2] == is_text.shape else out

    def generate(model):
        settings = {
            "max_new_tokens": 2,
            "do_sample": False,
            "num_beams": 1,
            "prefix_allowed_tokens_fn": lambda *_: [7],
        }
        settings |= {"decoder_start_token_id": 2} if model.config.is_encoder_decoder else {}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(tokens, attention_mask=on_the_left.long(), **settings).logits)

    yield "no padding", lambda model: forward(model, everything)
    yield "padding on the left", lambda model: forward(model, on_the_left)
    yield "padding on the right", lambda model: forward(model, on_the_left.flip(1))
    if model.can_generate():
        yield "generate", generate


def seeded(use, model):
    torch.manual_seed(0)
    return use(model)


@pytest.mark.parametrize("name", chosen())
def test_eager_result_or_a_refusal_at_load(name, record_property):
    try:
        config = every_model.tiny_config(name)
        eager = every_model.build(name, config, "sdpa" if name in UNLIKE_EAGER_UNDER_SDPA else "eager")
        seeded(next(uses(eager))[1], eager)
    except Exception as cause:
        if name in HARD_NAMES:
            raise
        pytest.skip(f"no tiny {name} runs on token ids under eager: {cause!r:.200}")
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            model = every_model.build(name, config, "vea")
    except vea_torch.UnsupportedError as refusal:
        assert 'load it with "eager"' in str(refusal)
        with pytest.raises((ValueError, KeyError)):
            every_model.build(name, config, "sdpa")
        record_property("outcome", "refused")
        return
    record_property("outcome", "sdpa" if any('uses "sdpa"' in str(x.message) for x in warned) else "vea")
    for label, use in uses(eager):
        try:
            want = seeded(use, eager)
        except Exception:
            record_property("eager fails", label)
            continue
        assert rel_l1(seeded(use, model), want) < BOUND, label
        with vea_torch.swap(Unrounded()):
            assert rel_l1(seeded(use, model), want) < BOUND, f"{label}, as the kernels get it"
