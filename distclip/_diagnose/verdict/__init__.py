"""After a script under `distclip run`: what its files prove."""
