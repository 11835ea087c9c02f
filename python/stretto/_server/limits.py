"""What a server accepts."""

import dataclasses
import math

MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPTS = 2048  # It also bounds the choices of a request, and the texts to embed or to rank.
MAX_MESSAGES = 16384
MAX_TOOLS = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024  # In `logit_bias` and in `stop_token_ids`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that a server's owner may change. docs/server.md describes them."""

    body_bytes: int = 8 << 20
    total_body_bytes: int = 256 << 20
    queue: int = 1024
    prompt_tokens: int = 1 << 21
    schema_bytes: int = 64 << 10
    schema_seconds: int = 2
    client_seconds: float = 30

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value) not in (int, field.type) or not 0 < value < math.inf:
                kind = "integer" if field.type is int else "number"
                raise ValueError(f"`{field.name}` is {value!r}, but must be a positive {kind}.")
