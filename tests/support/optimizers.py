"""Optimizers of many kinds, and a way to tell that a step has changed nothing."""

import copy

import torch

from stretto.optim import Muon, parameter_groups


class Homemade(torch.optim.Optimizer):
    """Does what PyTorch's own do not: it replaces tensors, nests its state, and counts in Python."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + 1
                moments = state.setdefault("moments", [torch.zeros_like(parameter), {}])
                moments[0] = 0.5 * moments[0] + parameter.grad
                moments[1].setdefault("seen", parameter.new_zeros(7, dtype=torch.uint8)[::2]).add_(1)
                state.setdefault("history", []).append(state["step"])
                parameter.data = 0.9 * parameter - group["lr"] * moments[0]
        return loss


class Shrinking(torch.optim.SGD):
    """Changes the weights after the step of its base, whose own hooks run too."""

    def __init__(self, parameters):
        torch.optim.SGD([torch.zeros(1)])
        super().__init__(parameters, lr=0.1, momentum=0.9)

    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data.mul_(0.5)
        return loss


def _matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


SKIPPING = {
    "fused": lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "muon": lambda model: Muon(parameter_groups(model)),
}
UNDONE = {
    "foreach": lambda model: torch.optim.AdamW(model.parameters(), foreach=True),
    "for loop": lambda model: torch.optim.AdamW(model.parameters(), foreach=False, amsgrad=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters()),
    "pytorch's muon": lambda model: torch.optim.Muon(_matrices(model), lr=0.02),
    "homemade": lambda model: Homemade(model.parameters()),
    "subclass": lambda model: Shrinking(model.parameters()),
}


def snapshot(optimizer):
    """Reads the state directly, because `state_dict` runs hooks."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    states = [optimizer.state.get(each, {}) for each in parameters]
    counts = [group.get("count") for group in optimizer.param_groups]
    return copy.deepcopy([[each.detach() for each in parameters], states, counts])


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
