"""`samebit check`: tests that an engine or a server gives the same bits under any load."""
