"""The modules of sentence-transformers that follow the pooling. Each maps fp32 vectors to fp32 vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto._serving.encoding.files import Files, inside
from stretto._serving.encoding.settings import Settings

VECTORS = "sentence_embedding"
_ACTIVATIONS = {
    f"{home}.{each.__name__}": each
    for each in (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish)
    for home in (each.__module__, "torch.nn")
}


class Flow(NamedTuple):
    """The key under which that library keeps the vectors between two modules, and their width."""

    key: str
    width: int


class Dense(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, bias: bool, activation: nn.Module, adds_input: bool
    ) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if adds_input:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1)


def _next_key(settings: Settings, flow: Flow) -> str:
    settings.choose("module_input_name", [flow.key], VECTORS)
    return settings.take("module_output_name", str, flow.key)


def _check_width(settings: Settings, key: str, flow: Flow) -> None:
    if (width := settings.size(key, is_needed=True)) != flow.width:
        settings.fail(f"`{key}` is {width}, but the module before it gives {flow.width} values")


def _dense(settings: Settings, flow: Flow) -> tuple[nn.Module, Flow]:
    _check_width(settings, "in_features", flow)
    width, bias = settings.size("out_features", is_needed=True), settings.take("bias", bool, True)
    activation = _ACTIVATIONS[settings.choose("activation_function", _ACTIVATIONS, "torch.nn.Tanh")]
    step = Dense(flow.width, width, bias, activation(), settings.take("use_residual", bool, False))
    return step, Flow(_next_key(settings, flow), width)


def _layer_norm(settings: Settings, flow: Flow) -> tuple[nn.Module, Flow]:
    _check_width(settings, "dimension", flow)
    return LayerNorm(flow.width), Flow(_next_key(settings, flow), flow.width)


def _normalize(settings: Settings, flow: Flow) -> tuple[nn.Module, Flow]:
    return Normalize(), Flow(_next_key(settings, flow), flow.width)


def _dropout(settings: Settings, flow: Flow) -> tuple[nn.Module, Flow]:
    settings.skip("dropout")
    return nn.Identity(), flow


STEPS: dict[str, Callable[[Settings, Flow], tuple[nn.Module, Flow]]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
    "Dropout": _dropout,
}


def read_step(files: Files, kind: str, folder: str, flow: Flow) -> tuple[nn.Module, Flow]:
    settings = Settings(files, inside(folder, "config.json"))
    with torch.device("meta"):
        step, flow = STEPS[kind](settings, flow)
    settings.finish()
    if step.state_dict():
        weights = files.weights(folder)
        try:
            step.load_state_dict(weights, assign=True)
        except (RuntimeError, TypeError) as error:
            settings.fail(f"the settings do not fit the weights beside them ({' '.join(str(error).split())})")
    return step.float().requires_grad_(False), flow
