"""A folder for the import path of child processes, in which they find `paddle`."""
