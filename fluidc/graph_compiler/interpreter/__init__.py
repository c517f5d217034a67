"""Running a graph: each operator's function is called once, on arrays or to make native tasks."""
