"""The hooks on backward passes."""
