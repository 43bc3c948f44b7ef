"""The OpenAI-compatible API. Only `app` knows HTTP, so batch files share the rest."""
