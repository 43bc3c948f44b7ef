"""A model as a graph of values, and the passes that turn it into the ops of a backend."""
