"""What a compiled graph runs on. It knows arrays and tasks, and nothing of graphs."""
