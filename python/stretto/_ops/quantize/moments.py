"""What calibration knows of the inputs that a weight multiplies."""

import torch
from torch import Tensor

# The diagonal is raised by this share of its mean, and by more if there are few rows for each column.
_DAMPING, _DAMPING_OF_FEW_ROWS = 0.01, 0.1


class Moments:
    """Sums X^T X over batches of rows."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self._sum, self._rows = torch.zeros(columns, columns, dtype=torch.float32, device=device), 0

    def add(self, inputs: Tensor) -> "Moments":
        rows = inputs.detach().flatten(0, -2).float() if inputs.dim() > 1 else inputs.detach()[None].float()
        self._sum.addmm_(rows.T, rows)
        self._rows += len(rows)
        return self

    def factor(self, name: str) -> Tensor | None:
        """The `factor` of the native `Quantize`, or None if the inputs say nothing. `name` names them."""
        if self._sum.is_meta:
            return self._sum
        mean = self._sum.diagonal().double().mean().item() if len(self._sum) else 0
        if not self._sum.isfinite().all():
            raise ValueError(
                f"{name} overflows or holds NaN. Calibrate in bfloat16 or float32, on finite values."
            )
        if mean == 0:
            return None
        damped = self._sum / mean
        damping = _DAMPING + _DAMPING_OF_FEW_ROWS * len(damped) / self._rows
        while True:  # Rounding may have left the sum slightly indefinite.
            damped.diagonal().add_(damping)
            factor: Tensor
            factor, failure = torch.linalg.cholesky_ex(damped)
            if not failure:
                return factor.contiguous()
            damping *= 4
