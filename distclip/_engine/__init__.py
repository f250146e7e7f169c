"""A rule's schedule, and running it: measure, decide, agree, apply."""
