"""OpenAI batch files: JSONL requests in, JSONL results out."""
