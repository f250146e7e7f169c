"""`distclip compare`: read two runs, match their parameters, find the differences, and put them into words."""
