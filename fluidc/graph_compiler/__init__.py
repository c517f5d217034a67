"""From a typed graph to a function that runs natively. It knows no front end."""
