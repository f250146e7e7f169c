"""The options that look at each backward pass by itself: `by_rank` and `drop_outliers`. Start with `own_norm.py`."""
