"""A model's files as the frontend reads them: the hub, the tokenizer and the fingerprint."""
