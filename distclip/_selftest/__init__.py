"""This folder holds what `distclip selftest` checks and times.

It stores nothing and changes no default, because ranks that chose their kernels separately would drift apart.
"""
