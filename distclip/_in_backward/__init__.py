"""Clip and step during the backward pass, so that the model's gradients never exist all at once."""
