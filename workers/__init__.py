"""Model definitions, weight loading and the code that turns a step into kernel calls."""
