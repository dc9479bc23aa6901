"""Deciding what is held out from its origin alone."""

import xxhash


def held_out(origin: str, fraction: float) -> bool:
    """Whether the thing called `origin` is held out.

    The answer depends on nothing else, and what a smaller fraction holds out, a larger one does.
    """
    return xxhash.xxh3_64_intdigest(origin.encode(errors="surrogatepass")) < fraction * 2**64
