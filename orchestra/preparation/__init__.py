"""From a command to its run and its blocks, which are made on the cluster if need be."""
