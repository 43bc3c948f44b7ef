"""A call becomes checked requests."""
