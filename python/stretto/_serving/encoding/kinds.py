"""Tells from a model's files or its class whether it generates, embeds or reranks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from stretto._serving.encoding.files import Files
from stretto._serving.encoding.pooling import Pooling
from stretto._serving.encoding.recipe import Kind, Recipe, read_recipe


def _classes_in(mapping: Any) -> set[str]:
    return {name for each in mapping.values() for name in ([each] if isinstance(each, str) else each)}


_GENERATORS = _classes_in(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_CLASSIFIERS = _classes_in(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
_BACKBONES = _classes_in(modeling_auto.MODEL_MAPPING_NAMES) | _classes_in(
    modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
)
# The wrappers that add nothing to what the model inside them computes.
_WRAPPERS = ("peft.", "torch._dynamo.", "torch.nn.parallel.")


def _kind_of(classes: Sequence[str]) -> Kind | None:
    """None leaves the model to the generating engine, which refuses what it cannot run."""
    for name in classes:
        if name in _GENERATORS:
            return None
        if name in _CLASSIFIERS:
            return "rerank"
        if name in _BACKBONES or name.endswith(("ForMaskedLM", "ForPreTraining")):
            return "embed"
    return None


def _default_recipe(kind: Kind, config: dict[str, Any]) -> Recipe:
    """What sentence-transformers does with a model that has none of its files."""
    saved_as = (config.get("architectures") or [""])[0]
    is_causal = saved_as.endswith("ForCausalLM") and config.get("is_causal", True)
    return Recipe(kind, None if kind == "rerank" else Pooling(("lasttoken" if is_causal else "mean",)))


def recipe_for_name(name: Any) -> Recipe | None:
    """Returns None for a model that neither embeds nor reranks."""
    files = Files(name)
    try:
        config = files.json("config.json") or {}
    except OSError:
        return None  # transformers says better why a name cannot be loaded.
    kind = _kind_of(config.get("architectures") or ())
    try:
        files.path("modules.json")
    except OSError:
        # Without the hub, a language model is still served from a cache that never heard of modules.json.
        if kind is None:
            return None
        raise
    return read_recipe(files) or (None if kind is None else _default_recipe(kind, config))


def model_in(wrapper: Any) -> Any:
    inside = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    return next((each for each in inside if isinstance(each, PreTrainedModel)), None)


def _check_wrappers(wrapper: nn.Module, model: nn.Module) -> None:
    for each in wrapper.modules():
        if each is model:
            return
        if not type(each).__module__.startswith(_WRAPPERS):
            raise TypeError(
                f"`model_or_name` is a {type(wrapper).__name__}, whose own code Engine would not run. Pass "
                "the transformers model inside it, or for sentence-transformers, the folder that you save it "
                "to."
            )
        for name, config in getattr(each, "peft_config", {}).items():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError(
                    f"The adapter {name!r} of `model_or_name` depends on the prompt as a whole, which Engine "
                    "does not implement. Use the model's own forward pass."
                )


def recipe_for_model(wrapper: Any) -> Recipe | None:
    """The class gives the kind, and the files from which the model was loaded give the rest."""
    model = model_in(wrapper)
    if (kind := _kind_of([each.__name__ for each in type(model).__mro__])) is None:
        return None
    _check_wrappers(wrapper, model)
    try:
        recipe = read_recipe(Files(model.name_or_path)) if model.name_or_path else None
    except OSError as error:
        raise OSError(
            f"`model_or_name` was loaded from {model.name_or_path}, whose files say how to pool and cannot "
            'be read now. Set its `name_or_path` to their folder, or to "" for the defaults.'
        ) from error
    # A classifier that was built on an embedding model has no use for that model's files, and vice versa.
    if recipe is None or (recipe.pooling is None) != (kind == "rerank"):
        return _default_recipe(kind, model.config.to_dict())
    return recipe
