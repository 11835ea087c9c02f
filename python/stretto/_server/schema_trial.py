"""A script that compiles the grammar on its input under limits, and prints what is wrong with it.

A thread cannot be stopped, nor its memory capped, so a grammar from a client is tried here first.
"""

import resource
import sys

MEMORY_BYTES = 1 << 30
# The server's own threads have at least twice this, so a grammar that passes cannot overflow their stacks.
_STACK_BYTES = 1 << 20
_BYTES_TO_WRITE = 64


def main(seconds: int) -> None:
    import llguidance

    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, MEMORY_BYTES),
        (resource.RLIMIT_STACK, _STACK_BYTES),
    ):
        hard = resource.getrlimit(kind)[1]
        lowest = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (lowest, lowest))
    limits = llguidance.LLParserLimits(verbose_errors=False)
    grammar = sys.stdin.buffer.read().decode()
    tokens = llguidance.LLTokenizer("byte")
    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=limits)
    # Much of the work waits for the first masks, so this writes the start of one answer.
    for _ in range(_BYTES_TO_WRITE):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if not matcher.is_stopped():
            matcher.consume_token(allowed[0])
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
