"""What the tests of the engine share."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import stretto
from stretto import _native
from stretto._core import kernel_listing, runtime
from stretto._serving.requests import Options, requests_for
from tests.support.models import llama
from tests.support.training import tiny

VOCABULARY = 264  # Every byte, and some special tokens.
BOS, EOS = 256, 257
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def served(family=llama, device="cpu", dtype=torch.bfloat16, **changes):
    """A tiny model that never ends a completion by itself."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return tiny(family, device, dtype, **{**tokens, **changes})


def byte_tokenizer():
    """It begins each text with BOS. Most characters outside ASCII take several tokens."""
    backend = Tokenizer(
        models.BPE(
            {each: index for index, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []
        )
    )
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def prompts_of(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (each,), generator=generator).tolist() for each in lengths]


def training_logprobs(model, ids, temperature=1.0):
    """Those of each token after the first, from a pass that records gradients."""
    tokens = torch.tensor([ids], device=model.device)
    hidden = model.get_decoder()(tokens, use_cache=False).last_hidden_state[0, :-1]
    cap = getattr(model.config, "final_logit_softcapping", None)
    weight = model.get_output_embeddings().weight
    return stretto.token_logprobs(
        hidden, weight, tokens[0, 1:], temperature=temperature, softcap=cap
    ).logprob.tolist()


def stock_logprobs(model, ids, temperature=1.0):
    """The same from an unpatched model."""
    tokens = torch.tensor([ids], device=model.device)
    with torch.no_grad():
        logits = model(input_ids=tokens, use_cache=False).logits[0, :-1].double()
    return (logits / temperature).log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].tolist()


def run_head(
    rows,
    weight,
    prompts,
    samples=1,
    *,
    bias=None,
    scale=1.0,
    softcap=None,
    scores=False,
    allowed=None,
    steps=10**9,
    **options,
):
    """Runs the native engine on a model whose hidden state is the row of `rows` at each token's position.

    It returns each request's scored and generated tokens, and why it finished.
    """
    settings = _native.EngineSettings()
    settings.vocabulary, settings.max_length, settings.pages = len(weight), len(rows) + 1, 100_000
    settings.step_requests = 2048
    engine, results = _native.Engine(settings), {}
    for request in requests_for(prompts, samples, Options.of({"max_tokens": 1, "seed": 0, **options}), ()):
        request.scores_prompt = scores
        if allowed is not None:
            request.constrain(allowed)
        results[engine.add(request)] = [[], None]

    def model(tables, sizes, *_):
        _, positions, *_, outputs = torch.frombuffer(tables, dtype=torch.int32).split(sizes)
        return rows[positions[outputs].to(rows.device)], weight, bias, scale, softcap

    while steps and any(finish is None for _, finish in results.values()):
        updates, steps = [], steps - 1
        with runtime.decoding(runtime.decoding_with()):
            runtime.launch_with(functools.partial(engine.step, model, None, updates), weight.device)
        for number, scored, generated, finish in updates:
            results[number] = [results[number][0] + scored + generated, finish]
    return list(results.values())


@functools.cache
def planned_sampling():
    rows, weight = (torch.empty(each, 136, dtype=torch.bfloat16, device="meta") for each in (1, 1001))
    with kernel_listing.recording() as found:
        run_head(rows, weight, [[0]], steps=1)
    return found
