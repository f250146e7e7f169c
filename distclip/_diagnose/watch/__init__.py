"""This runs inside a script under `distclip run`. It measures the gradients and writes them down, and sends no message.

`wrappers` and `patches` report the script's backward passes, clipping calls and optimizer steps to the `Watcher`.
It takes *looks*, each of which holds the local norms of some gradients at one moment, and collects them in an
`OpenStep`. When the step ends, `effects` compares the looks, and `journal` writes the step as a row. What a rank can
tell without the others is written once, as a *remark*.
"""
