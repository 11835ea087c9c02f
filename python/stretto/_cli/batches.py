"""The random batches of `stretto compare`: full, padded or packed."""

import dataclasses

import torch
from torch import Tensor

LAYOUTS = {"full": "", "padded": ", half of them padding", "packed": ", packed as four documents in each row"}
# The lengths of a packed row's documents, in eighths of the row. Each row begins with another of them.
_DOCUMENT_EIGHTHS = (4, 1, 2, 1)
SHORTEST_UNEVEN_ROW = sum(_DOCUMENT_EIGHTHS)
_IGNORED_LABEL = -100


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # Arguments of the model.
    labels: Tensor


def _document_positions(row: int, length: int) -> Tensor:
    eighths = torch.tensor(_DOCUMENT_EIGHTHS).roll(row)
    ends = eighths.cumsum(0) * length // SHORTEST_UNEVEN_ROW
    return torch.cat([torch.arange(each) for each in ends.diff(prepend=ends.new_zeros(1)).tolist()])


@dataclasses.dataclass(frozen=True)
class Recipe:
    rows: int
    length: int
    layout: str
    vocabulary: int
    padding_id: int
    device: torch.device

    def draw(self) -> Batch:
        """A new batch. Padding and the first token of a packed document have no label."""
        ids = torch.randint(self.vocabulary, (self.rows, self.length), device=self.device)
        if self.layout == "padded":
            # The lengths are spread evenly, and each row keeps a token to predict.
            shares = (torch.arange(self.rows, 0, -1, device=self.device) - 0.5) / self.rows
            lengths = (shares * self.length).round().clamp_min(2)
            is_token = torch.arange(self.length, device=self.device) < lengths[:, None]
            inputs = {"input_ids": ids.where(is_token, self.padding_id), "attention_mask": is_token.long()}
            return Batch(inputs, ids.where(is_token, _IGNORED_LABEL))
        if self.layout == "packed":
            rows = [_document_positions(row, self.length) for row in range(self.rows)]
            positions = torch.stack(rows).to(self.device)
            return Batch(
                {"input_ids": ids, "position_ids": positions}, ids.where(positions > 0, _IGNORED_LABEL)
            )
        return Batch({"input_ids": ids}, ids)

    def one_row(self, longest: int) -> "Recipe":
        return dataclasses.replace(self, rows=1, length=min(self.length, longest))
