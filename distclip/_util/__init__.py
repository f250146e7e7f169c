"""Checks of arguments, wording, warnings and small arithmetic. Nothing here knows of models or process groups."""
