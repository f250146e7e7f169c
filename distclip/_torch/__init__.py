"""These files hold the private torch names, by subject. Those of a wrapper are in its adapter in `_layout/`."""
