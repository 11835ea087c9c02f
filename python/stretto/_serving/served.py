"""Sets up the models of an Engine, and gives each call the variant of them that it is to run."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from stretto import _native
from stretto._core.arguments import autocast_on
from stretto._patch import unpatch
from stretto._serving import cache, loading
from stretto._serving.attention import UnsupportedError
from stretto._serving.forward import Forward
from stretto._serving.loop import CachePlan, Loop, Variant
from stretto._serving.probe import Structure, structure_of
from stretto._serving.ranks.share import division_of, outline_of, share_of
from stretto._serving.ranks.team import LeadingRunner, Team
from stretto._serving.requests import integer
from stretto._serving.runner import Runner
from stretto._serving.twin import adapters_of, check_adapters
from stretto.hf._exactness import make_exact, why_not_exact

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Choices:
    """The arguments of `Engine`."""

    max_length: int | None
    cache_bytes: int | None
    cache_dtype: Any
    exact: bool
    speculate: int
    frozen: bool
    group: Any = None


def _prepared(given: Any, argument: str, is_exact: bool, team: Team | None = None) -> tuple[Any, Structure]:
    """A stock model that is refused stays stock."""
    if loading.is_name(given):
        given = loading.load_model(given, team and division_of(outline_of(given), team.size))
    model, was_stock = loading.language_model_in(given, argument), False
    try:
        check_adapters(given)
        model = model if team is None else share_of(model)
        was_stock = loading.ensure_patched(model)
        if was_stock and is_exact and team is None:
            make_exact(model)  # Done this early, it spares the layers a trace.
        structure = structure_of(model, autocast_on(model.device))
    except UnsupportedError as error:
        if was_stock:
            unpatch(model)
        raise ValueError(f"Engine cannot serve {type(model).__name__}, because {error}.") from error.__cause__
    if is_exact and team is None:
        make_exact(model)
    return model, structure


def _cache_dtype(given: Any) -> torch.dtype | None:
    if given is not None and given not in ("fp8", cache.FP8):
        raise ValueError(
            f'`cache_dtype` is {given!r}, but must be "fp8", or None for the dtype of the model.'
        )
    return None if given is None else cache.FP8


class Served:
    def __init__(self, model: Any, draft: Any, choices: Choices) -> None:
        self._choices, self._cache_dtype = choices, _cache_dtype(choices.cache_dtype)
        if choices.cache_bytes is not None and integer("cache_bytes", choices.cache_bytes) <= 0:
            raise ValueError(f"`cache_bytes` is {choices.cache_bytes}, but must be positive.")
        if draft is not None and choices.speculate == 0:
            raise ValueError(
                "`draft` is given, but `speculate` is 0. Set it to the number of guesses, such as 4."
            )
        team = None if choices.group is None else Team(choices.group)
        self.team = team if team is not None and team.size > 1 else None
        self.model, self.structure = _prepared(model, "model_or_name", choices.exact, self.team)
        self._draft, self._structures = None, [self.structure]
        if draft is not None:
            self._draft, of_draft = _prepared(draft, "draft", is_exact=False)
            self._structures.append(of_draft)
            self._check_draft(self._draft, of_draft)
        self._device: torch.device = self.model.device
        layouts = [each.layout for each in self._structures]
        settings, max_bytes = self._settings(), choices.cache_bytes
        self._autocast_of_team = autocast_on(self.model.device)
        if self.team is not None and max_bytes is None:
            own = cache.default_page_bytes(layouts[0], settings.step_requests, self._device)
            max_bytes = self.team.least(own)
        self.loop = Loop(settings, CachePlan(layouts, max_bytes, self._cache_dtype, choices.frozen))
        self._variants: dict[tuple[torch.dtype | None, str | None], Variant] = {}
        self._lock = threading.Lock()

    def _check_draft(self, draft: Any, structure: Structure) -> None:
        if (draft.device, structure.vocabulary) != (self.model.device, self.structure.vocabulary):
            raise ValueError(
                f"`draft` has {structure.vocabulary} tokens and is on {draft.device}, but the model has "
                f"{self.structure.vocabulary} and is on {self.model.device}. They must agree."
            )

    def _settings(self) -> _native.EngineSettings:
        settings, shortest = _native.EngineSettings(), min(self._structures, key=lambda each: each.max_length)
        settings.vocabulary = self.structure.vocabulary
        settings.max_length = min(shortest.max_length, _native.MAX_POSITIONS)
        if self._choices.max_length is not None:
            settings.max_length = integer("max_length", self._choices.max_length)
        if settings.max_length > shortest.max_length:
            whose = "the model" if shortest is self.structure else "the draft model"
            raise ValueError(
                f"`max_length` is {settings.max_length}, but {whose} takes at most {shortest.max_length} "
                f"tokens, {shortest.why_max_length}. Lower it."
            )
        settings.speculate = integer("speculate", self._choices.speculate)
        for name, value in self._settings_for_device().items():
            setattr(settings, name, value)
        return settings

    def _settings_for_device(self) -> dict[str, int]:
        has_graphs = self._device.type == "cuda" and not any(each.waits for each in self._structures)
        found: dict[str, int] = {
            "pads_small_steps": has_graphs,
            "runs_ahead": has_graphs and self.team is None,
        }
        if state_bytes := sum(each.layout.state_bytes() for each in self._structures):
            most = max(cache.max_state_bytes(self._device) // state_bytes, 1)
            return {
                **found,
                "has_states": True,
                "step_requests": min(_native.EngineSettings().step_requests, most),
            }
        return found

    def _follow_device(self) -> None:
        """A trainer moves its model to the GPU after the engine has been made."""
        if self._draft is not None:
            self._check_draft(self._draft, self._structures[1])
        if self.model.device != self._device:
            models = [self.model] if self._draft is None else [self.model, self._draft]
            self._structures = [structure_of(each, autocast_on(each.device)) for each in models]
            before, self._device = self._device, self.model.device
            try:
                self.loop.configure(**self._settings_for_device())
            except RuntimeError:
                self._device = before
                raise

    def check_is_trained_by(self, trainer: Any) -> None:
        if self._choices.frozen or not any(each is self.model for each in trainer.model.modules()):
            raise ValueError(
                "The engine does not follow the trainer's weights, so its rollouts would be stale. Load the "
                "model yourself, pass that one object to both, and leave out `frozen`."
            )
        if getattr(trainer.args, "cast_lm_head_to_fp32", False):
            raise ValueError(
                "`cast_lm_head_to_fp32` is set, but the engine's head computes in the model's dtype. Turn "
                "it off."
            )
        with self._refusing():
            check_adapters(trainer.model)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise ValueError(
                f"Engine can no longer serve {type(self.model).__name__}, because {error}."
            ) from None

    def check_adapter(self, adapter: str | None) -> None:
        if adapter is None:
            return
        if adapter not in (known := adapters_of(self.model)):
            raise ValueError(
                f"`adapter` is {adapter!r}, but the model's adapters are {known}. Load it with PEFT."
            )
        if any(vars(each).get("merged_adapters") for each in self.model.modules()):
            raise ValueError(
                f"`adapter` is {adapter!r}, but one is merged into the weights. Unmerge it first."
            )

    def variant(self, autocast: torch.dtype | None, adapter: str | None) -> Variant:
        """Unless the models are frozen, it is a new one, because nothing reports every change of a weight."""
        self.check_adapter(adapter)
        if self.team is not None and (autocast, adapter) != (self._autocast_of_team, None):
            raise ValueError(
                "With `group`, a call can name no `adapter`, and must have the autocast of the constructor."
            )
        if not self._choices.frozen:
            return self._new_variant(autocast, adapter)
        with self._lock:
            if (autocast, adapter) not in self._variants:
                self._variants[autocast, adapter] = self._new_variant(autocast, adapter)
            return self._variants[autocast, adapter]

    def _new_variant(self, autocast: torch.dtype | None, adapter: str | None) -> Variant:
        with self._refusing(), torch.inference_mode(False):
            self._follow_device()
            forward, team = Forward(self.model, autocast, adapter), self.team
            is_exact = self._choices.exact and team is None
            runners = [LeadingRunner(forward, team) if team and team.is_leader else Runner(forward, is_exact)]
            if self._draft is not None:
                runners.append(Runner(Forward(self._draft, autocast), is_exact=False))
        return Variant(runners)

    def follow(self, until_closed: bool) -> Any:
        if self.team is None or self.team.is_leader:
            raise RuntimeError("Only the ranks of `group` other than 0 can follow.")
        runner = self.variant(self._autocast_of_team, None).runners[0]
        with torch.inference_mode(False):
            return self.team.follow(runner, self.structure.layout, until_closed)

    def together(self, call: Callable[[], Result]) -> Result:
        """Only rank 0 makes the call, and every rank gets its result."""
        if self.team is None:
            return call()
        found: Result = self.team.lead(call) if self.team.is_leader else self.follow(until_closed=False)
        return found

    def why_not_exact(self) -> list[str]:
        if self.team is not None:
            return [f"The {self.team.size} ranks each round their part of a sum."]
        if not self._choices.exact:
            return ["The engine was made with exact=False."]
        own = ["The cache rounds keys and values to FP8."] if self._cache_dtype is not None else []
        return [*own, *why_not_exact(self.model)]

    def describe(self) -> str:
        with self._refusing():
            check_adapters(self.model)
            self._follow_device()
        choices, layout = self._choices, self.structure.layout
        dtype = self._cache_dtype or autocast_on(self.model.device) or self.model.dtype
        per_token = layout.page_bytes(dtype) // _native.PAGE_TOKENS
        guesser = "repeats within each request" if self._draft is None else f"a {type(self._draft).__name__}"
        name = str(dtype).removeprefix("torch.")
        lifetime = "kept between calls" if choices.frozen else "freed and forgotten after each call"
        lines = [
            f"{type(self.model).__name__} on {self.model.device}, up to {self.loop.settings.max_length} "
            "tokens a request",
            f"Cache: {len(layout.layers)} layers in {name}, {per_token / 1024:g} KiB a token, {lifetime}",
            f"Speculation: {choices.speculate} guesses from {guesser}"
            if choices.speculate
            else "Speculation: off",
        ]
        if layout.states:
            size, most = layout.state_bytes() / 1024, self.loop.settings.step_requests
            lines.append(f"States: {size:g} KiB a request, for up to {most} at once. No prefixes are shared")
        if self._device.type == "cuda":
            is_on = self.loop.settings.pads_small_steps
            lines.append(
                "CUDA graphs: on" if is_on else "CUDA graphs: off, because the forward pass waits for the GPU"
            )
        if reasons := self.why_not_exact():
            lines += [
                "Not exact: log-probabilities may differ from the training pass's.",
                *(f"  {each}" for each in reasons),
            ]
        else:
            lines.append("Exact: log-probabilities equal the training pass's bit for bit.")
        return "\n".join(lines)
