"""Samebit: LLM inference that returns the same bits, always."""
