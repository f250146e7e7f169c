"""The audit. Ranks make `statements` of `fingerprints`; one takes a `census`, works out `views` and gives a `verdict`.

A *piece* is what one rank holds of a tensor. A *whole* is the pieces that DTensor or FSDP1 shows to be one tensor, so a
slice cut by hand is a whole. A *family* is the wholes that are copies of each other. A rank's *view* is the wholes that
its norm adds up, and is right if it holds one of each family.
"""
