"""The private form of a program, and the means to check and to rewrite it."""
