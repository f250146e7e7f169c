"""Every collective in the package, and the plans that say which of them run."""
