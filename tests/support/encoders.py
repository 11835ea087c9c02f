"""Tiny models that embed or rerank, their tokenizer, and an fp64 reference that runs each text alone."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

CLS, PAD, SEP = 0, 1, 2
VOCABULARY, WIDTH, POSITIONS = 264, 64, 66
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": PAD,
    "bos_token_id": CLS,
    "eos_token_id": SEP,
    "num_labels": 1,
}
_DECODER = {"num_key_value_heads": 1, "head_dim": 32}
_MODERNBERT = {
    "local_attention": 8,
    "global_attn_every_n_layers": 2,
    "cls_token_id": CLS,
    "sep_token_id": SEP,
}
# For each name, the model type and what it needs beside the common sizes. Windows are shorter than texts.
FAMILIES = {
    "modernbert": ("modernbert", _MODERNBERT),
    "modernbert-mean": ("modernbert", {**_MODERNBERT, "classifier_pooling": "mean"}),
    "qwen3": ("qwen3", _DECODER),
    "qwen3-no-padding": ("qwen3", {**_DECODER, "pad_token_id": None}),
    "qwen3-ends-in-padding": ("qwen3", {**_DECODER, "pad_token_id": SEP}),
    "qwen3-bidirectional": ("qwen3", {**_DECODER, "is_causal": False}),
    "mistral": ("mistral", {**_DECODER, "sliding_window": 5}),
    "gemma3-bidirectional": (
        "gemma3_text",
        {**_DECODER, "sliding_window": 8, "use_bidirectional_attention": True},
    ),
    "distilbert": ("distilbert", {"hidden_dim": 96}),
    "deberta-v2": ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "convbert": ("convbert", {"embedding_size": WIDTH}),
    "longformer": ("longformer", {"attention_window": 8}),
    **{each: (each, _DECODER) for each in ("eurobert", "gemma2", "lfm2", "llama")},
    "mixtral": ("mixtral", {**_DECODER, "experts_implementation": "eager"}),
    "t5": ("t5", {"d_kv": 32, "d_ff": 96}),
}


def encoder(family="bert", kind="embed", device="cpu", dtype=torch.float32, **changes):
    model_type, own = FAMILIES.get(family, (family, {}))
    config = transformers.AutoConfig.for_model(model_type, **{**_SIZES, **own, **changes})
    builder = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    model = (builder if kind == "embed" else transformers.AutoModelForSequenceClassification).from_config(
        config
    )
    # As initialised, attention is almost uniform, biases are zero and gains are one, which hides mistakes.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif family != "t5":
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.to(device).eval()


def tokenizer(has_types=True, **options):
    """It has a token for each byte, and joins a pair as BERT does."""
    special = ["<s>", "<pad>", "</s>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({each: index for index, each in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(special)
    backend.post_processor = processors.BertProcessing(("</s>", SEP), ("<s>", CLS))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token="<s>",
        pad_token="<pad>",
        sep_token="</s>",
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        **options,
    )


def tokenizer_for(model):
    return tokenizer(has_types=getattr(model.config, "type_vocab_size", 0) > 1)


def each_alone(model, inputs, dtype=None):
    """An unpatched model's scores or mean hidden states, for what the tokenizer returned for each text."""
    own = copy.deepcopy(model)
    for parameter in own.parameters() if dtype else ():
        parameter.data = parameter.data.to(dtype)
    found = []
    with torch.no_grad():
        for each in inputs:
            output = own(**{name: torch.tensor([ids], device=own.device) for name, ids in each.items()})
            is_score = "logits" in output
            found.append(
                output.logits.double()[0, 0].sigmoid()
                if is_score
                else output.last_hidden_state[0].double().mean(0)
            )
    return torch.stack(found).cpu()
