"""The core's updates become outputs."""
