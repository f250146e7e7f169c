"""Argument checks, profiler ranges, and the private torch names, a file for each subject."""
