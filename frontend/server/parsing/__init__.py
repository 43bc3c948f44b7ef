"""Splits what a model writes into reasoning, content and tool calls, as it is written."""
