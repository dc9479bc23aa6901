"""Where work runs: a Ray cluster, or this process. The only package that imports Ray."""
