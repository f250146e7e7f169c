"""What looks at a call without changing it: checking mode, the audit, `describe`, the history, and warnings."""
