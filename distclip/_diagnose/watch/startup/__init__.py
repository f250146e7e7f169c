"""`distclip run` puts this folder on the `PYTHONPATH` of the processes that the script launches."""
