"""Inside a script under `distclip run`: measure its gradients, and write them down. It sends no message."""
