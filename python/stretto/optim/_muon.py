"""Muon, with AdamW for the parameters that are no matrices."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stretto._core.faults import skip_flag
from stretto._core.signals import signals_deferred
from stretto._ops.muon.polar import WORKSPACE_BYTES, Coefficients
from stretto.optim._adamw import MOMENTS, AdamWStep
from stretto.optim._arena import DryRun, Layout, reserve, scratch_from
from stretto.optim._groups import SortedGroup
from stretto.optim._matrices import Splits, Step, Weight
from stretto.optim._options import COEFFICIENTS, STEPS, check_names, check_state, checked_step
from stretto.optim._ranks import Share, laid_out_as, share_of, stepped_copies
from stretto.optim._team import Team

# As torch.optim.AdamW. With `fused`, a loaded state's step counts go to their parameter's device.
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "fused": True}
_ADAMW_RATE = 1e-3
_OPTIONS_THAT_SHAPE_MEMORY = ("method", "coefficients", "workspace_bytes", "splits", "split_rows")
_MAX_KNOWN_LAYOUTS = 256


def _is_adamw(group: Any) -> bool:
    return isinstance(group, dict) and group.get("algorithm") == "adamw"


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with the same arguments, defaults and state, for matrices and 3-D stacks of them.

    A parameter group with `"algorithm": "adamw"` is stepped by AdamW, and takes AdamW's options. Without an
    `lr` of its own it runs at no more than AdamW's default rate, since Muon's rates are far larger.

    Args:
        ns_coefficients: as in PyTorch, or "polar_express", or a list with one triple for each step.
        method: as in `stretto.polar`, except that "auto" always evaluates `ns_coefficients`.
        splits: for merged weights, how many equal parts their rows form, or each part's rows. Each part is
            treated as a parameter of its own.
        process_group: under DDP, the ranks that have the same parameters and gradients. They share the
            work. FSDP2's parameters name their ranks themselves.
        workspace_bytes: bounds a step's scratch memory, as in `stretto.polar`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = STEPS,
        adjust_lr_fn: str | None = None,
        *,
        method: str = "auto",
        splits: Splits = 1,
        process_group: Any = None,
        workspace_bytes: int = WORKSPACE_BYTES,
    ) -> None:
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise TypeError(
                f"`process_group` is {process_group!r}, but must be one that this rank is in, such as "
                "torch.distributed.group.WORLD."
            )
        self._replicas = process_group
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "algorithm": "muon",
            "method": method,
            "splits": splits,
            "workspace_bytes": workspace_bytes,
        }
        if isinstance(params, Iterable) and not isinstance(params, Tensor | set):  # Those are refused below.
            params = list[Any](params)
        self._is_all_adamw = isinstance(params, list) and all(
            _is_adamw(each) and not isinstance(each, SortedGroup) for each in params
        )
        super().__init__(params, defaults)

    # A copy or a pickle leaves out the process group, and so does all the work itself.
    _replicas: Any = None
    _is_all_adamw = False
    _is_half_stepped = False
    _reads_skip_flag = True  # See _core/faults.py.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_names(param_group, self.defaults)
        if _is_adamw(param_group):
            rate = {} if "lr" in param_group else {"lr": self._rate_for_adamw()}
            param_group = {**_ADAMW_DEFAULTS, **rate, **param_group}
        super().add_param_group(param_group)
        try:
            checked_step(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _rate_for_adamw(self) -> Any:
        lr = self.defaults["lr"]
        checked_step({**self.defaults, **_ADAMW_DEFAULTS, "algorithm": "adamw"})
        if self._is_all_adamw or self.defaults["adjust_lr_fn"] == "match_rms_adamw" or lr <= _ADAMW_RATE:
            return lr
        if isinstance(lr, Tensor):
            raise ValueError(
                f"An AdamW group has no `lr`, and Muon's, {lr.item():g}, is too large for it. Give it its "
                'own, as in parameter_groups(model, adamw={"lr": 3e-4}).'
            )
        return _ADAMW_RATE

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Options that the saved groups lack, as those of `torch.optim.Muon` do, stay as they are."""
        before, saved_groups = self.param_groups, state_dict["param_groups"]
        groups = self._grouped_as(saved_groups)
        for number, (own, saved) in enumerate(zip(groups, saved_groups, strict=False)):
            algorithm = saved.get("algorithm", "muon" if "ns_steps" in saved else "another optimizer")
            if algorithm != own["algorithm"]:
                raise ValueError(
                    f"Group {number} of `state_dict` is for {algorithm}, but this optimizer's is for "
                    f"{own['algorithm']}. Build the groups as they were when it was saved."
                )
            for parameter, key in zip(own["params"], saved["params"], strict=False):
                for name in ("momentum_buffer", *MOMENTS):
                    moment = state_dict["state"].get(key, {}).get(name)
                    if moment is not None and moment.shape != parameter.shape:
                        raise ValueError(
                            f"Parameter {key} has shape {list(parameter.shape)}, but its {name} in "
                            f"`state_dict` has {list(moment.shape)}. List the parameters as they were saved."
                        )
        self.param_groups = groups
        try:
            super().load_state_dict(state_dict)
        except BaseException:
            self.param_groups = before
            raise
        self._is_half_stepped = False
        for own, loaded in zip(groups, self.param_groups, strict=True):
            for name, value in own.items():
                if name not in ("amsgrad", "maximize", "decoupled_weight_decay"):
                    loaded.setdefault(name, value)

    def _grouped_as(self, saved_groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Parameters that have names go back into the groups that they were saved in."""
        own, saved = (
            [group.get("param_names", []) for group in groups] for groups in (self.param_groups, saved_groups)
        )
        parameters = [each for group in self.param_groups for each in group["params"]]
        by_name = dict(zip(itertools.chain(*own), parameters, strict=False))
        if (
            own == saved
            or len(by_name) != len(parameters)
            or sorted(by_name) != sorted(itertools.chain(*saved))
        ):
            return self.param_groups
        return [
            {**self.defaults, **group, "params": [by_name[name] for name in group["param_names"]]}
            for group in saved_groups
        ]

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """All that can fail comes before the first change, and signals wait until after the last."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._is_half_stepped:
            raise RuntimeError(
                "An earlier step stopped halfway, so some parameters are a step ahead. Load a checkpoint of "
                "the model and of this optimizer, on all ranks."
            )
        steps = [checked_step(group) for group in self.param_groups]
        trained = [self._trained(group) for group in self.param_groups]
        changed = list(itertools.chain(*trained))
        gradients = [[laid_out_as(each, each.grad) for each in parameters] for parameters in trained]
        team, adamws, shares = Team(changed, self._replicas), [], []
        with team.all_or_none():
            skip = skip_flag(changed)
            for group, step, parameters, own in zip(
                self.param_groups, steps, trained, gradients, strict=True
            ):
                if step is None:
                    adamws.append(
                        AdamWStep(group, parameters, own, [self.state[each] for each in parameters])
                    )
                else:
                    weights = list(map(Weight, parameters, own, map(self._momentum, parameters)))
                    shares.append((step, share_of(weights, self._replicas)))
            arenas = reserve([self._layouts(step, share) for step, share in shares])
        copies = [
            pair for step, share in shares for each in share.gathered for pair in stepped_copies(step, each)
        ]
        skip = team.agreed(skip)
        keeps = skip.bool() if copies and skip is not None else None

        with signals_deferred(), self._all_of_it():
            torch.autograd.graph.increment_version(changed)
            for old, new in copies:
                old.copy_(new if keeps is None else torch.where(keeps, old, new, out=new))
            for (step, share), arena in zip(shares, arenas, strict=True):
                with scratch_from(arena):
                    share.take(step._replace(skip=skip))
            for adamw in adamws:
                adamw.take(skip)
        return loss

    @contextlib.contextmanager
    def _all_of_it(self) -> Iterator[None]:
        """Only a second Ctrl-C, or a host that is out of memory, can still stop a step."""
        try:
            yield
        except (KeyboardInterrupt, MemoryError, torch.OutOfMemoryError):
            self._is_half_stepped = True
            raise

    def _trained(self, group: dict[str, Any]) -> list[Any]:
        parameters = []
        for number, parameter in enumerate(group["params"]):
            if parameter.grad is not None:
                check_state(group, number, self.state.get(parameter, {}))
                parameters.append(parameter)
        return parameters

    def _momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]

    def _layouts(self, step: Step, share: Share) -> dict[int, Layout]:
        """A step that is skipped shows what memory each device needs, and compiles the kernels."""
        known: dict[Hashable, dict[int, Layout]] = vars(self).setdefault("_known_layouts", {})
        outline = share.outline()
        key = repr([step.options.get(name) for name in _OPTIONS_THAT_SHAPE_MEMORY]), *outline
        if key not in known:
            dry_runs = {device: DryRun() for device, *_ in outline}
            with scratch_from(dry_runs):
                for device in dry_runs:
                    skip = torch.ones((), device=device if device >= 0 else "cpu")
                    share.on(device).take(step._replace(skip=skip), is_rehearsal=True)
            if len(known) >= _MAX_KNOWN_LAYOUTS:
                known.clear()
            known[key] = {device: dry_run.layout() for device, dry_run in dry_runs.items()}
        return known[key]
