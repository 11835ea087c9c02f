"""Muon, with AdamW for the parameters that are no matrices."""

from collections.abc import Callable, Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from stretto._arguments import check_floating
from stretto._polar import WORKSPACE_BYTES, Coefficients, iteration_of, refuse_polynomial
from stretto.optim._matrices import GAINS, Splits, Step, Weight, rows_of_parts
from stretto.optim._ranks import take_step

# As torch.optim.Muon.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_STEPS = 5
# As torch.optim.AdamW. With `fused`, a loaded state's step counts go to their parameter's device.
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "fused": True}


def _check_not_negative(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and value >= 0):  # type: ignore[operator]
        raise ValueError(f"`{name}` is {value!r}, but must be a number that is not negative.")


def _check_matrix(name: str, parameter: Tensor, splits: Any) -> None:
    check_floating(name, parameter)
    if parameter.dim() not in (2, 3):
        raise ValueError(
            f"`{name}` has shape {list(parameter.shape)}, but Muon takes matrices and stacks of them. "
            'Put it in a group with algorithm="adamw", as stretto.optim.parameter_groups(model) does.'
        )
    counts = splits if isinstance(splits, tuple | list) else [splits]
    rows = parameter.shape[-2]
    if (
        not all(isinstance(each, int) and each > 0 for each in counts)
        or sum(rows_of_parts(rows, splits)) != rows
    ):
        raise ValueError(
            f"`splits` is {splits!r}, but `{name}` has {rows} rows. Pass a number of equal parts that "
            "divides them, or each part's rows."
        )


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon`, with the same arguments, defaults and state, for matrices and 3-D stacks of them.

    A parameter group with `"algorithm": "adamw"` is stepped by AdamW, and may have its `betas` and `eps`.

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
        ns_coefficients: Coefficients = _COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = _STEPS,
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
        super().__init__(params, defaults)

    # A copy or a pickle leaves out the process group, and so does all the work itself.
    _replicas: Any = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and param_group.get("algorithm") == "adamw":
            param_group = {**_ADAMW_DEFAULTS, **param_group}
        super().add_param_group(param_group)
        try:
            self._checked(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Options that the saved groups lack, as those of `torch.optim.Muon` do, stay as they are."""
        before = self.param_groups
        for number, (own, saved) in enumerate(zip(before, state_dict["param_groups"], strict=False)):
            algorithm = saved.get("algorithm", "muon" if "ns_steps" in saved else "another optimizer")
            if algorithm != own["algorithm"]:
                raise ValueError(
                    f"Group {number} of `state_dict` is for {algorithm}, but this optimizer's is for "
                    f"{own['algorithm']}. Build the groups as they were when it was saved."
                )
            for parameter, key in zip(own["params"], saved["params"], strict=False):
                buffer = state_dict["state"].get(key, {}).get("momentum_buffer")
                if buffer is not None and buffer.shape != parameter.shape:
                    raise ValueError(
                        f"Parameter {key} has shape {list(parameter.shape)}, but its momentum in "
                        f"`state_dict` has {list(buffer.shape)}. List the parameters as they were saved."
                    )
        super().load_state_dict(state_dict)
        for own, loaded in zip(before, self.param_groups, strict=True):
            for name, value in own.items():
                loaded.setdefault(name, value)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # All is checked first, so that an error leaves no model half stepped.
        steps = [self._checked(group) for group in self.param_groups]
        trained = [[each for each in group["params"] if each.grad is not None] for group in self.param_groups]
        if any(parameter.grad.is_sparse for parameters in trained for parameter in parameters):
            raise RuntimeError("A gradient is sparse, but Muon needs dense ones. Use sparse=False.")
        for group, step, parameters in zip(self.param_groups, steps, trained, strict=True):
            if step is None:
                self._step_adamw(group, parameters)
            else:
                weights = [
                    Weight(each, each.grad, self._zeros(each, "momentum_buffer")) for each in parameters
                ]
                take_step(step, weights, self._replicas)
                torch.autograd.graph.increment_version(parameters)
        return loss

    def _zeros(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if name not in state:
            state[name] = torch.zeros_like(parameter)
        return state[name]

    def _step_adamw(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        adamw(
            parameters,
            [each.grad for each in parameters],
            [self._zeros(each, "exp_avg") for each in parameters],
            [self._zeros(each, "exp_avg_sq") for each in parameters],
            [],
            [self.state[each]["step"] for each in parameters],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    @staticmethod
    def _checked(group: dict[str, Any]) -> Step | None:
        """None for a group of AdamW's."""
        lr = group["lr"]
        if not isinstance(lr, Tensor) or lr.is_cpu:
            _check_not_negative("lr", lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr)
        elif lr.numel() != 1:
            raise ValueError(f"`lr` has shape {list(lr.shape)}, but must have one element.")
        _check_not_negative("weight_decay", group["weight_decay"])
        if group["algorithm"] == "adamw":
            _check_not_negative("eps", group["eps"])
            betas = group["betas"]
            if not (
                isinstance(betas, Collection) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
            ):
                raise ValueError(f"`betas` is {betas}, but must be two numbers from 0 to below 1.")
            return None
        if group["algorithm"] != "muon":
            raise ValueError(f'`algorithm` is {group["algorithm"]!r}, but must be "muon" or "adamw".')
        _check_not_negative("momentum", group["momentum"])
        if group["adjust_lr_fn"] not in list(GAINS):
            known = ", ".join(map(repr, GAINS))
            raise ValueError(f"`adjust_lr_fn` is {group['adjust_lr_fn']!r}, but must be one of {known}.")
        # This runs at every step, so one parameter stands for all that are alike.
        for number in {(each.shape, each.dtype): i for i, each in enumerate(group["params"])}.values():
            name = group["param_names"][number] if "param_names" in group else f"params[{number}]"
            _check_matrix(name, group["params"][number], group["splits"])
        refuse_polynomial(group["method"], "ns_coefficients", group["ns_coefficients"], _COEFFICIENTS)
        refuse_polynomial(group["method"], "ns_steps", group["ns_steps"], _STEPS)
        options = [
            group[name] for name in ("method", "ns_coefficients", "ns_steps", "eps", "workspace_bytes")
        ]
        return Step(
            iteration_of(*options, prefix="ns_"),  # type: ignore[misc]
            group["splits"],
            group["momentum"],
            bool(group["nesterov"]),
            lr,
            group["weight_decay"],
            GAINS[group["adjust_lr_fn"]],
        )
