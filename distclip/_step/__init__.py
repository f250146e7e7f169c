"""The optimizer step around a clipping call: unscaling and skipping. Start with `step.py`."""
