"""Reads from a model's sentence-transformers files what is to happen before and after its transformer."""

import dataclasses
from typing import Literal

from torch import nn

from stretto._serving.encoding.files import Files, inside
from stretto._serving.encoding.pooling import Pooling, read_pooling
from stretto._serving.encoding.settings import Settings
from stretto._serving.encoding.steps import STEPS, VECTORS, Flow, read_step

Kind = Literal["embed", "rerank"]
_KINDS: dict[str, Kind] = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
# Early releases named the transformer's file after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each task, the model's output and the key that it gets.
_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}
# A reranker's score is the sigmoid of its logit, whichever of these its files name.
SCORE_ACTIVATIONS = [
    f"torch.nn.{each}"
    for each in ("Identity", "Sigmoid", "modules.linear.Identity", "modules.activation.Sigmoid")
]


@dataclasses.dataclass
class Recipe:
    kind: Kind
    pooling: Pooling | None = None  # None if the model has a classifier of its own.
    is_from_files: bool = False
    folder: str = ""  # Of the transformer and its tokenizer.
    max_length: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)
    default_prompt: str = ""
    steps: nn.Sequential = dataclasses.field(default_factory=nn.Sequential)
    kept_width: int | None = None  # Only so many of a vector's first values are returned.


def _read_model(files: Files) -> Recipe:
    settings = Settings(files, "config_sentence_transformers.json")
    recipe = Recipe(_KINDS[settings.choose("model_type", _KINDS, "SentenceTransformer")], is_from_files=True)
    prompts = settings.take("prompts", dict, {})
    if not all(isinstance(each, str | None) for each in prompts.values()):
        settings.fail(f"`prompts` is {prompts}, but must map names to texts")
    recipe.prompts = {name: each or "" for name, each in prompts.items()}
    if (name := settings.take("default_prompt_name", str)) is not None:
        if name not in prompts:
            settings.fail(f"`default_prompt_name` is {name!r}, but the prompts are {list(prompts)}")
        recipe.default_prompt = recipe.prompts[name]
    if recipe.kind == "embed":
        recipe.kept_width = settings.size("truncate_dim")
    else:
        settings.choose("activation_fn", SCORE_ACTIVATIONS)
    settings.skip("__version__", "similarity_fn_name")
    settings.finish()
    return recipe


def _read_transformer(files: Files, recipe: Recipe) -> bool:
    """Returns whether it is a classifier."""
    for each in _ARCHITECTURES:
        if (settings := Settings(files, inside(recipe.folder, f"sentence_{each}_config.json"))).exists:
            break
    recipe.max_length = settings.size("max_seq_length")
    recipe.lowers_case = settings.take("do_lower_case", bool, False)
    task = settings.choose("transformer_task", _OUTPUTS, "feature-extraction")
    output, key = _OUTPUTS[task]
    settings.choose("modality_config", [{"text": {"method": "forward", "method_output_name": output}}])
    settings.choose("module_output_name", [key])
    settings.skip("unpad_inputs")
    settings.finish()
    return key == "scores"


def _modules_in(files: Files, entries: list[object]) -> list[tuple[str, str]]:
    """The class and the folder of each. A class is only ever looked up in this package's own table."""
    found = []
    for entry in entries:
        settings = Settings(files, "modules.json", entry if isinstance(entry, dict) else {})
        reference, folder = settings.take("type", str), settings.take("path", str)
        if reference is None or folder is None:
            settings.fail(f"the entry {entry!r} lacks a `type` or a `path`")
        kind = reference.rpartition(".")[2]
        if not reference.startswith("sentence_transformers.") or kind not in (
            "Transformer",
            "Pooling",
            *STEPS,
        ):
            settings.refuse("type", reference)
        settings.skip("idx", "name")
        settings.finish()
        found.append((kind, folder))
    return found


def read_recipe(files: Files) -> Recipe | None:
    """Returns None for a model that has no such files."""
    if (entries := files.json("modules.json", list)) is None:
        return None
    recipe, modules = _read_model(files), _modules_in(files, entries)
    kinds, listing = [kind for kind, _ in modules], Settings(files, "modules.json", {})
    if kinds[:1] != ["Transformer"]:
        listing.refuse("the list of modules", kinds)
    recipe.folder = modules[0][1]
    if _read_transformer(files, recipe):
        if (recipe.kind, len(kinds)) != ("rerank", 1):
            listing.refuse("the list of modules", ["a classifier", *kinds[1:]])
        return recipe
    if kinds[1:2] != ["Pooling"] or not STEPS.keys() >= {*kinds[2:]}:
        listing.refuse("the list of modules", kinds)
    recipe.pooling = read_pooling(Settings(files, inside(modules[1][1], "config.json")))
    flow = Flow(VECTORS, len(recipe.pooling.modes) * (recipe.pooling.token_width or 0))
    for kind, folder in modules[2:]:
        step, flow = read_step(files, kind, folder, flow)
        recipe.steps.append(step)
    if flow != (Flow(VECTORS, flow.width) if recipe.kind == "embed" else Flow("scores", 1)):
        listing.refuse("the last module's result", f"{flow.width} values named {flow.key}")
    return recipe
