"""The private torch names, a file for each subject. Those of a wrapper are in its adapter in `_layout/`."""
