"""Ways of generating. Each takes a model and a cache, and gives logits that rounding hardly moves."""

import copy
import inspect

import torch

TEXT = torch.randint(3, 50, (2, 900), generator=torch.Generator().manual_seed(0))


def with_cache(model, cache):
    """Newer Transformers have another name for the argument."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def prompt(model, length, padding=(0, 0), side="left"):
    place = torch.arange(length)
    is_text = (place if side == "left" else place.flip(0)) >= torch.tensor(padding)[:, None]
    tokens = TEXT[: len(padding), :length] * is_text
    return {"input_ids": tokens.to(model.device), "attention_mask": is_text.long().to(model.device)}


def generate(model, cache, inputs, steps=6, allowed=(7,), **settings):
    settings |= {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True}
    torch.manual_seed(0)
    output = model.generate(
        **inputs, **with_cache(model, cache), prefix_allowed_tokens_fn=lambda *_: list(allowed), **settings
    )
    return torch.stack(output.logits), output.sequences


def read(model, cache, tokens, mask=None):
    return model(tokens.to(model.device), attention_mask=mask, **with_cache(model, cache)).logits


def greedy(model, cache):
    """It crosses the end of a page."""
    return generate(model, cache, prompt(model, 253))[0]


def one_token(model, cache):
    return generate(model, cache, prompt(model, 1))[0]


def left_padding(model, cache):
    return generate(model, cache, prompt(model, 200, (3, 150)))[0]


def beams(model, cache):
    logits, sequences = generate(model, cache, prompt(model, 200, (0, 9)), allowed=(7, 8, 9), num_beams=3)
    return torch.cat([logits.flatten(), sequences.flatten()])


def several_samples(model, cache):
    settings = {"allowed": (7, 8, 9), "do_sample": True, "num_return_sequences": 3}
    return generate(model, cache, prompt(model, 40, (0, 9)), **settings)[0]


def rejected_drafts(model, cache):
    """The prompt repeats itself, so drafts are looked up in it, and the model goes on otherwise."""
    inputs = prompt(model, 190, (0,))
    inputs["input_ids"][0, ::7] = 7
    settings = {"prompt_lookup_num_tokens": 5, "max_matching_ngram_size": 1, "max_new_tokens": 8}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    return torch.stack(model.generate(**inputs, **with_cache(model, cache), **settings).logits)


def short_chunks(model, cache):
    """The second sequence's first chunk is all padding, and the last chunk has one token."""
    return generate(model, cache, prompt(model, 101, (0, 30)), prefill_chunk_size=25)[0]


def long_chunks(model, cache):
    return generate(model, cache, prompt(model, 600, (0, 310)), prefill_chunk_size=300)[0]


def second_turn(model, cache, padding=0):
    inputs = prompt(model, 130, (0, 20))
    _, sequences = generate(model, cache, inputs)
    more = prompt(model, 70, (padding, 0))
    answer = torch.ones_like(sequences[:, 130:])
    mask = torch.cat([inputs["attention_mask"], answer, more["attention_mask"]], 1)
    return generate(
        model, cache, {"input_ids": torch.cat([sequences, more["input_ids"]], 1), "attention_mask": mask}
    )[0]


def padded_second_turn(model, cache):
    return second_turn(model, cache, padding=15)


def right_padding(model, cache):
    inputs = prompt(model, 50, (0, 20), side="right")
    read(model, cache, inputs["input_ids"], inputs["attention_mask"])
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    return read(model, cache, TEXT[:, 50:53], mask)


def short_turn_after_padding(model, cache):
    """The steps go on until the padding has left a window of 12."""
    inputs = prompt(model, 30, (0, 5), side="right")
    inputs["attention_mask"][0, 20:23] = 0
    return generate(model, cache, inputs, steps=16)[0]


def shared_prefix(model, cache):
    """One prompt serves a copy, a larger batch, and a part of that."""
    read(model, cache, TEXT[:1, :200])
    results = [read(model, copy.deepcopy(cache), TEXT[:1, 200:203])]
    cache.batch_repeat_interleave(4)
    results.append(read(model, cache, TEXT[0, :8].view(4, 2)))
    cache.batch_select_indices(torch.tensor([3, 1], device=model.device))
    results.append(read(model, cache, TEXT[:, :1]))
    return torch.cat([x.flatten() for x in results])


def crop_into_the_padding(model, cache):
    inputs = prompt(model, 300, (0, 40))
    read(model, cache, inputs["input_ids"], inputs["attention_mask"])
    cache.crop(-270)
    return read(model, cache, inputs["input_ids"][:, 30:60], inputs["attention_mask"][:, :60])[:, 10:]


WAYS = [greedy, one_token, left_padding, beams, several_samples, rejected_drafts, short_chunks, long_chunks]
WAYS += [second_turn, padded_second_turn, right_padding, shared_prefix, crop_into_the_padding]
