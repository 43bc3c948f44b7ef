"""Requests and their results in files: OpenAI's batches, a server's record, and their audit."""
