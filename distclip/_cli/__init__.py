"""The commands: `run`, `report`, `compare` and `selftest`. `main.py` reads the command line."""

DEFAULT_FOLDER = "distclip-record"
