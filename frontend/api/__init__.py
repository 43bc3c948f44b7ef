"""What a caller builds or receives: arguments, parameters, prompts, outputs and errors."""
