"""HTTP alone: the app, keys, connections, control routes and metrics."""
