"""Programs, blocks, variables and operators: what a user builds, before anything runs."""
