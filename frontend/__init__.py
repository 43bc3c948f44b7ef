"""The user-facing engines: tokenizing, detokenizing, the HTTP server and the command line."""
