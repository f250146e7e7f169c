"""The training loop's events, and what acts on them: unscaling, skipping and dropping. Start with `events`."""
