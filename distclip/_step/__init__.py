"""The optimizer step around a clipping call: optimizer wrappers, loss scaling and skipping."""
