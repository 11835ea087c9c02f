"""A script that compiles the grammar on its input under limits, and prints what is wrong with it.

A thread cannot be stopped, nor its memory capped, so a grammar from a client is tried here first.
"""

import resource
import sys

MEMORY_BYTES = 1 << 30
# The server's own threads have at least twice this, so a grammar that passes cannot overflow their stacks.
_STACK_BYTES = 1 << 20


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
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(messages[0].encode() if is_error else b"")


if __name__ == "__main__":
    main(int(sys.argv[1]))
