"""A conversation becomes a prompt, and tokens become events. Nothing here knows a protocol."""
