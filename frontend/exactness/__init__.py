"""Stores results as records, and verifies them."""
