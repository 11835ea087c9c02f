"""Prompts, options and text, as users give and read them."""

import math
import random
import types

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models

import stretto
from stretto._serving.completions import joined
from stretto._serving.requests import encoded
from stretto._serving.text import Text
from tests.support.serving import BOS, EOS, byte_tokenizer, served

CHAT = [{"role": "user", "content": "{{ 7 * 7 }} größe"}]


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def engine(tokenizer):
    """Its cache holds 16 pages, or 1024 tokens."""
    return stretto.Engine(served(), tokenizer, cache_bytes=1 << 19, frozen=True)


def ids_of(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], []], {}, ValueError, "no tokens"),
        ([[1, 264]], {}, ValueError, "`prompt` has the token id 264, but the model's ids are from 0 to 263"),
        ([[-100]], {}, ValueError, "token id -100"),
        ([[2**40]], {}, ValueError, "token id in `prompt` is 1099511627776"),
        ([[1.5]], {}, TypeError, "token id in `prompt` is 1.5"),
        ({"input_ids": [[1]]}, {}, TypeError, "`prompts` is a dict"),
        ([None], {}, TypeError, "`prompt` is None"),
        (
            [[1] * 1000],
            {"max_tokens": 25},
            ValueError,
            "1000 tokens .* 25, but the whole cache holds only 1024",
        ),
        ([[1] * 2000], {"max_tokens": 49}, ValueError, "at most `max_length`, which is 2048"),
        ("a", {"max_tokens": -1}, ValueError, "`max_tokens` is -1"),
        ("a", {"max_tokens": 2**63 - 1}, ValueError, "at most `max_length`"),
        ("a", {"max_tokens": "9"}, TypeError, "`max_tokens` is '9'"),
        ("a", {"max_new_tokens": 9}, TypeError, "`max_new_tokens` is not an option.*max_tokens"),
        ("a", {"temperature": -1}, ValueError, "`temperature` is -1"),
        ("a", {"temperature": math.nan}, ValueError, "`temperature` is nan"),
        ("a", {"top_p": 0}, ValueError, "`top_p` is 0"),
        ("a", {"top_k": -1}, ValueError, "`top_k` is -1"),
        ("a", {"min_p": 2}, ValueError, "`min_p` is 2"),
        ("a", {"n": 0}, ValueError, "`n` is 0"),
        ("a", {"stop": [""]}, ValueError, r"`stop` is \[''\]"),
        ("a", {"stop": 2}, ValueError, "use `stop_token_ids`"),
        ("a", {"stop_token_ids": [191222]}, ValueError, "`stop_token_ids` has the token id 191222"),
        ("a", {"logit_bias": {191222: 1}}, ValueError, "`logit_bias` has the token id 191222"),
        ("a", {"logit_bias": {1: math.inf}}, ValueError, "`logit_bias` is inf"),
        ("a", {"presence_penalty": math.nan}, ValueError, "`presence_penalty` is nan"),
        ("a", {"repetition_penalty": 0}, ValueError, "`repetition_penalty` is 0"),
        ("a", {"top_logprobs": 21}, ValueError, "`top_logprobs` is 21"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_the_others_go_on(engine, prompts, options, error, message):
    other, steps = engine.stream([1], max_tokens=1), engine.statistics()["steps"]
    with pytest.raises(error, match=message):
        engine.generate(prompts, **options)
    assert (engine.statistics()["steps"], engine.statistics()["waiting"]) == (steps, 1)
    assert len(joined(list(other)).token_ids) == 1


def test_a_stream_is_refused_before_it_is_read(engine):
    with pytest.raises(ValueError, match="token id 999"):
        engine.stream([999])


def test_every_form_of_a_prompt(engine, tokenizer):
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    text = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert ids.count(BOS) == 1 and encoded(CHAT, tokenizer) == encoded(text, tokenizer) == ids
    wanted = engine.generate([ids], 2, seed=0)
    for prompt in (CHAT, text, text.removeprefix("<s>"), ids, tuple(ids), torch.tensor(ids), np.array(ids)):
        assert engine.generate(prompt, 2, seed=0) == engine.generate([prompt], 2, seed=0) == wanted
    assert engine.generate(torch.tensor([ids]), np.int64(2), np.float32(1), seed=0, top_p=None) == wanted
    assert engine.generate([]) == [] and engine.generate(ids, 0) == [
        stretto.Completion([], [], "", "length", [])
    ]


def test_text_needs_a_tokenizer():
    engine = stretto.Engine(served())
    assert engine.generate([1], 1)[0].text is None
    for prompt, options in (("a", {}), ([1], {"stop": "a"})):
        with pytest.raises(ValueError, match="no tokenizer"):
            engine.generate(prompt, **options)


def test_stop_tokens(engine):
    (ended,) = engine.generate("a", logit_bias={EOS: 100})
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([EOS], "", "stop")
    (whole,) = engine.generate("a", 3, logit_bias={EOS: 100}, ignore_eos=True)
    assert (whole.token_ids, whole.finish_reason) == ([EOS] * 3, "length")
    (last,) = engine.generate("a", 1, logit_bias={9: 100}, stop_token_ids=[9])
    assert (last.token_ids, last.finish_reason) == ([9], "stop")


def test_stop_strings(engine, tokenizer):
    options = {"seed": 3, "logit_bias": dict.fromkeys(ids_of(tokenizer, "abcdefgh"), 30), "top_logprobs": 2}
    (whole,) = engine.generate("x", 16, **options)
    stop = whole.text[9:12]
    end = whole.text.index(stop)
    (cut, _) = engine.generate(["x", "y"], 16, stop=["zz", stop], **options)
    assert (cut.text, cut.finish_reason) == (whole.text[:end], "stop")
    assert cut.token_ids == whole.token_ids[: end + 3] and cut.top_logprobs == whole.top_logprobs[: end + 3]
    assert joined(list(engine.stream("x", max_tokens=16, stop=stop, **options))) == cut
    assert engine.statistics()["used_pages"] == 0


def test_text_is_held_back_until_it_is_certain(tokenizer):
    def parts(pieces, stop):
        text = Text(tokenizer, [BOS], stop)
        return [text.add(each, each is pieces[-1])[0] for each in pieces]

    pieces = [ids_of(tokenizer, each) for each in ("DEF", "G", "HI", "J")]
    assert parts(pieces, ["DEFGHIJ"]) == ["", "", "", ""]
    assert parts(pieces, ["FGX", "IJK"]) == ["DE", "", "FGH", "IJ"]
    assert parts([[each] for each in ids_of(tokenizer, "é文")], []) == ["", "é", "", "", "文"]


@pytest.mark.parametrize("seed", range(20))
def test_text_is_the_tokenizers_up_to_the_first_stop(tokenizer, seed):
    rng = random.Random(seed)
    tokens = rng.choices([*ids_of(tokenizer, "aab é文"), EOS], k=40)
    stop = rng.choice(["aab", "b a", "é", "never"])
    text, pieces = Text(tokenizer, ids_of(tokenizer, "x文"[: rng.randint(1, 2)]), [stop]), []
    while tokens[len(pieces) * 3 :] and not text.has_stopped:
        first = len(pieces) * 3
        pieces.append(text.add(tokens[first : first + 3], first + 3 >= len(tokens))[0])
    assert "".join(pieces) == tokenizer.decode(tokens, skip_special_tokens=True).partition(stop)[0]


def test_text_from_a_tokenizer_that_falls_back_to_bytes():
    """This is the kind that Llama 2 and Mistral have."""
    words = [*(f"<0x{each:02X}>" for each in range(256)), "▁cat"]
    backend = Tokenizer(models.BPE({each: index for index, each in enumerate(words)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )

    def text(prompt, tokens):
        return Text(types.SimpleNamespace(backend_tokenizer=backend), prompt, ()).add(tokens, True)[0]

    assert text([256], [10, 0xE4, 256, 256]) == "\n\ufffd cat cat"
    assert text([256, 10], [0xE4, 256]) == "\ufffd cat"
    assert text([256, *"龘龘".encode()], [256]) == " cat"
    rng = random.Random(0)
    for _ in range(200):
        prompt, tokens = (rng.choices([256, 10, *"龘".encode()], k=each) for each in (8, 20))
        assert text(prompt, tokens).count("cat") == tokens.count(256)


def test_closing_a_stream_that_was_never_read_cancels_it(engine):
    stream = engine.stream([5, 6, 7])
    assert engine.statistics()["waiting"] == 1
    stream.close()
    assert engine.statistics()["waiting"] == 0
