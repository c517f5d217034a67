"""Fluid's API: programs, the layers that build them, and what trains, runs and saves them."""
