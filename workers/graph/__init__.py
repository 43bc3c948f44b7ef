"""A model as a graph of values, and the passes that prepare it for a backend."""
