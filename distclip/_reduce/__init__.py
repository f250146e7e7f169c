"""This folder holds every collective in the package, and the plans that say which of them run."""
