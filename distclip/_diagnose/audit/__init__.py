"""In an audit, each rank describes its shards, and one rank judges them all.

1. `local_audit`: a rank takes fingerprints of what it holds. `agreement` makes sure that its messages will not hang.
2. `full_tensors`: the shards are joined as DTensor and FSDP1 say, so a slice cut by hand is a full tensor. Full tensors
   with equal values form a replica set.
3. `declared_norms`: the topology says which full tensors each rank's norm adds up.
4. `conclusion`: a norm is right if it adds up one of each replica set. `causes` explains one that does not.
"""
