"""`stretto.quantize_model`. It imports transformers only when called."""

from typing import Any

from stretto._core.precision import check_precision
from stretto._ops.quantize.quantize import checked_block
from stretto._patch import Model, check_model


def quantize_model(
    model: Model,
    format: str = "nvfp4",
    *,
    precision: str | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
) -> Model:
    """Quantizes the weights of a model's decoder layers for inference, and frees the originals.

    In place; returns `model`, in eval mode and with its parameters frozen. Embeddings, norms, biases, routers
    and the head stay as they are. Save it with `save_pretrained`. An error leaves the model as it was.

    Args:
        model: of a family that `stretto.patch` knows, or a module that contains one.
        format: "nvfp4", "mxfp8" or "fp8", in the usual blocks of `stretto.quantize`.
        precision: the format to which activations are rounded. By default they keep the model's dtype.
        calibration: for "nvfp4", a text, a list of texts, or token ids. The weights are rounded so that the
            layers' outputs on it change little.
        tokenizer: for that text. By default it is loaded from where the model came from.
    """
    check_model(model)
    checked_block(format, None)
    check_precision(precision)
    if calibration is not None and format != "nvfp4":
        raise ValueError(f'`format` is {format!r}, but `calibration` is only for "nvfp4". Leave it out.')
    from stretto.hf._calibration import passages_of
    from stretto.hf._rounding import quantize_layers

    passages = () if calibration is None else passages_of(model, calibration, tokenizer)
    quantize_layers(model, format, precision, passages)
    return model
