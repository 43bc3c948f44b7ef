"""Stores results, verifies them, and checks that an engine or a server is exact."""
