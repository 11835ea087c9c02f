"""What `polar` and Muon compute, by other means: on singular values in fp64, and by the plain iteration."""

import torch

TORCH_STEP = (3.4445, -4.775, 2.0315)
_PUBLISHED = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]
POLAR_EXPRESS = [(a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in _PUBLISHED]


def exact(x, steps=POLAR_EXPRESS, eps=0.0):
    u, s, vh = torch.linalg.svd(x.double().cpu(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).clamp(min=eps)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return ((u * s[..., None, :]) @ vh).to(x.device)


def iterated(x, steps=POLAR_EXPRESS):
    """In the dtype of x."""
    y = x.mT if x.shape[-2] > x.shape[-1] else x
    y = y / torch.linalg.matrix_norm(y, keepdim=True)
    for a, b, c in steps:
        gram = y @ y.mT
        y = a * y + (b * gram + c * gram @ gram) @ y
    return y.mT if x.shape[-2] > x.shape[-1] else y
