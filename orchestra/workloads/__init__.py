"""Built-in workloads, a package each. They use only what `orchestra` exports."""
