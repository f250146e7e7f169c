"""This folder has argument checks, wording, warnings and small formulas. It knows of no model or process group."""
