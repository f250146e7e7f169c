"""Measure: from a rule's needs to `Stats`, by one read and one plan. Apply: from a `Decision` to writes."""
