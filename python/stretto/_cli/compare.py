"""`stretto compare`: checks the options, runs a model unpatched and patched, and prints what differs."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import stretto
from stretto._cli import loading, timing, verdict
from stretto._cli.batches import LAYOUTS, SHORTEST_UNEVEN_ROW, Batch, Recipe
from stretto._cli.differences import Differences, differences
from stretto._cli.errors import CommandError, is_out_of_memory, summary_of
from stretto._cli.steps import PRECISIONS, Precision, sharing_parameters, step
from stretto._cli.tasks import Task
from stretto._patching.choices import has_scan

# The default --batch, --sequence and --dtype.
_DEFAULTS = {"cuda": (4, 2048, "bf16"), "cpu": (1, 128, "fp32")}
_SMALLER = "Try a smaller --batch or --sequence, or fewer --layers."
_WORSE_STATUS = 3


def _require_room(parameters: int, precision: Precision, device: torch.device) -> None:
    """Refuses a model that cannot fit, before its weights are downloaded.

    On the CPU the estimate includes the copies that the comparison makes, because Linux kills a process that
    runs out of memory instead of letting the allocation fail.
    """
    size = precision.weights.itemsize
    if device.type == "cuda":
        needed, present = parameters * 2 * size, torch.cuda.get_device_properties(device).total_memory
    else:
        needed = parameters * (3 * size + (0 if precision == PRECISIONS["fp32"] else 4))
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise CommandError(
            f"The weights and gradients need {needed / 2**30:.0f} GiB, "
            f"but {device} has {present / 2**30:.0f} GiB. Keep fewer --layers."
        )


def _require_stock_packing(model: Any, layout: str) -> None:
    if layout == "packed" and any(has_scan(type(each)) for each in model.modules()):
        raise CommandError(
            "The stock model mixes packed documents in its recurrences, which the patched one keeps apart. "
            "So the two cannot be compared. Use --layout full or padded."
        )


def _require_length(sequence: int, layout: str) -> None:
    if sequence == 1:
        raise CommandError("--sequence is 1, but must be at least 2, so that there is a token to predict.")
    if layout != "full" and sequence < SHORTEST_UNEVEN_ROW:
        raise CommandError(
            f"--sequence is {sequence}, but must be at least {SHORTEST_UNEVEN_ROW} with --layout {layout}."
        )


def _require_unpatched_step(unpatched: Any, task: Task, recipe: Recipe, precision: Precision) -> None:
    """Runs the unpatched model once, so that an inconsistent config is not mistaken for a bug in Stretto."""
    try:
        with torch.no_grad(), precision.around(recipe.device):
            task.loss(unpatched, recipe.one_row(SHORTEST_UNEVEN_ROW).draw())
    except Exception as error:
        if not is_out_of_memory(error):
            advice = (
                "Check its config." if recipe.layout == "full" else "Check its config, or try --layout full."
            )
            raise CommandError(f"The stock model does not run: {summary_of(error)} {advice}") from error


def _padding_id(config: Any) -> int:
    """Gives the config a padding token if it has none, as a classifier finds the end of a row by it."""
    text = config.get_text_config()
    found = getattr(text, "pad_token_id", None)
    if not isinstance(found, int) or not 0 <= found < text.vocab_size:
        found = text.pad_token_id = 0
    return found


def _first_batch(recipe: Recipe) -> Batch:
    try:
        return recipe.draw()
    except RuntimeError as error:
        raise CommandError(
            f"{recipe.rows} x {recipe.length} tokens do not fit in memory. {_SMALLER}"
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences two kinds of warning.

    transformers would list every weight of the layers that --layers drops, and a `FusionWarning` would repeat
    what the report says.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", stretto.FusionWarning)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _print_setting(source: loading.Source, model: Any, recipe: Recipe, precision: Precision) -> None:
    layers = model.config.get_text_config().num_hidden_layers
    place = torch.cuda.get_device_name(recipe.device) if recipe.device.type == "cuda" else "the CPU"
    has_other_inputs = model.config.get_text_config() is not model.config
    print(
        f"Model     {source.name}: {layers} of {source.all_layers} layers, "
        f"{model.num_parameters():,} parameters, {'its own' if source.has_weights else 'random'} weights\n"
        f"Step      forward and backward of {recipe.rows} x {recipe.length} random tokens"
        f"{LAYOUTS[recipe.layout]}; {'text only, ' * has_other_inputs}no optimizer, no dropout\n"
        f"Task      {type(model).__name__}, with {source.task.loss_description}\n"
        f"Runs in   {precision.description}, on {place}, with {model.config._attn_implementation} attention\n"
        f"Baseline  stock transformers {transformers.__version__} in eager mode, without torch.compile\n",
        flush=True,
    )


def _print_differences(found: Differences | None, shape: tuple[int, ...]) -> None:
    if found is None:
        print("The differences were not measured: two sets of gradients do not fit. Keep fewer --layers.")
        return
    if found.shape != shape:
        print(
            f"The differences are for {found.shape[0]} x {found.shape[1]} tokens, as memory ran out with all."
        )
    if found.lacks_reference:
        print("There is no comparison with fp32, which does not fit. Keep fewer --layers.")
    print(f"Loss: {found.unpatched_loss:.6f} stock, {found.patched_loss:.6f} Stretto")
    print(f"{'Relative difference':<22}{'loss':<10}{'all gradients':<15}worst gradient")
    for name, each in found.distances.items():
        print(f"  {name:<20}{each.loss:<10.1e}{each.gradients:<15.1e}{each.worst:.1e} ({each.worst_name})")


def _print_costs(costs: dict[str, timing.Cost], device: torch.device) -> None:
    print(f"{'':<11}{f'ms a step (range of {timing.ROUNDS} rounds)':<34}peak GiB above the weights")
    for name in ("stock", "Stretto"):
        if (cost := costs.get(name)) is None:
            print(f"  {name:<9}out of memory")
            continue
        times = f"{1e3 * cost.seconds:.1f} ({1e3 * cost.fastest:.1f} to {1e3 * cost.slowest:.1f})"
        memory = "measured on a GPU only" if cost.peak_bytes is None else f"{cost.peak_bytes / 2**30:.2f}"
        print(f"  {name:<9}{times:<34}{memory}")
    if len(costs) < 2:
        print(f"There is no speed-up to report. {_SMALLER}")
        return
    unpatched, ours = costs["stock"], costs["Stretto"]
    overlaps = max(unpatched.fastest, ours.fastest) <= min(unpatched.slowest, ours.slowest)
    print(f"Speed-up over eager: {unpatched.seconds / ours.seconds:.2f}x" + ", within the noise" * overlaps)
    if unpatched.peak_bytes and ours.peak_bytes:
        saved = unpatched.peak_bytes - ours.peak_bytes
        print(f"Memory saved: {saved / 2**30:.2f} GiB ({saved / unpatched.peak_bytes:.0%})")
    if device.type == "cpu":
        print("The CPU back end is for checking results. Its speed says nothing about a GPU's.")


def _judge(
    found: Differences | None, measure: Callable[[], Differences | None], precision: Precision, is_fp8: bool
) -> bool:
    """Prints the verdict, and returns whether Stretto's gradients are clearly worse than stock's."""
    if found is None:
        return False
    if reason := verdict.why_no_verdict(found, precision, is_fp8):
        print(f"The gradients are not judged, because {reason}.")
        return False
    if (problem := verdict.complaint(found, precision, is_fp8)) is None:
        allowance = ", allowing for --precision" * is_fp8
        print(f"Stretto's gradients are not clearly worse than stock's{allowance}.")
        return False
    for _ in range(verdict.BATCHES - 1):
        if (again := measure()) is not None and verdict.complaint(again, precision, is_fp8) is None:
            print(f"On this batch {problem}. That did not recur on another, so it counts as chance.")
            return False
    print(f"Stretto's gradients are clearly worse than stock's, on {verdict.BATCHES} batches: {problem}.")
    return True


def _run(
    unpatched: Any, task: Task, recipe: Recipe, batch: Batch, precision: Precision, options: dict[str, Any]
) -> int:
    """`batch` is the one that is timed, and `options` are those of `stretto.patch`."""
    patched = stretto.patch(sharing_parameters(unpatched), **options)
    print("Comparing results. On a GPU, the first run also compiles kernels.", file=sys.stderr)
    measure = functools.partial(differences, unpatched, patched, task, recipe, precision)
    found = measure()
    # `explain` comes after the first step, so that it also reports calls that fell back.
    with precision.around(recipe.device):
        print(stretto.explain(patched), end="\n\n")
    _print_differences(found, (recipe.rows, recipe.length))
    is_worse = _judge(found, measure, precision, options["precision"] is not None)
    print(flush=True)

    models = {"stock": unpatched, "Stretto": patched}
    steps = {name: functools.partial(step, model, task, batch, precision) for name, model in models.items()}
    costs = timing.measure_costs(steps, recipe.device)
    _print_costs(costs, recipe.device)
    if is_worse:
        print(
            "stretto: the patched model's gradients are clearly worse than stock's.",
            file=sys.stderr,
        )
        return _WORSE_STATUS
    return 0 if "Stretto" in costs else 1


@_quietly()
def compare(
    model: str,
    batch: int | None,
    sequence: int | None,
    dtype: str | None,
    layers: int | None,
    device: str | None,
    task: str | None,
    layout: str,
    **options: Any,
) -> int:
    """Prints the report, and returns the exit status.

    None stands for an option's default, and `options` go to `stretto.patch`.
    """
    place = loading.device_named(device)
    usual_batch, usual_sequence, usual_dtype = _DEFAULTS[place.type]
    precision, rows, length = (
        PRECISIONS[dtype or usual_dtype],
        batch or usual_batch,
        sequence or usual_sequence,
    )
    _require_length(length, layout)

    source = loading.find(model, layers, task)
    outline = loading.outline(source, precision.weights)
    _require_stock_packing(outline, layout)
    if not (report := stretto.explain(outline)).parts:
        print(report)
        return 1
    _require_room(outline.num_parameters(), precision, place)

    torch.manual_seed(0)
    with torch.cuda.device(place) if place.type == "cuda" else contextlib.nullcontext():
        unpatched = loading.load(source, loading.attention_for(outline), precision.weights, place)
        vocabulary = unpatched.config.get_text_config().vocab_size
        recipe = Recipe(rows, length, layout, vocabulary, _padding_id(unpatched.config), place)
        _require_unpatched_step(unpatched, source.task, recipe, precision)
        timed = _first_batch(recipe)
        _print_setting(source, unpatched, recipe, precision)
        return _run(unpatched, source.task, recipe, timed, precision, options)
