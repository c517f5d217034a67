"""What runs a program: tensors, scopes, plans and the executor."""
