"""One module for each API. Nothing here knows HTTP: the server and batch files both call it."""
