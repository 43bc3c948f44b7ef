"""Talks to the engine core, and replaces it when it is lost."""
