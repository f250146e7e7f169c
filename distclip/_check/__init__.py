"""Is the layout right? Checking mode, the audit, `describe`, and the warnings."""
