"""Is the clipping right? Checking mode, `audit`, and the two halves of `distclip run`: `watch` and `verdict`."""
