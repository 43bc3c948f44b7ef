"""A second reader of the model graph, which runs it under torch's autograd."""
