"""The commands. Each one parses its arguments, calls one function and prints the result."""
