"""Ready-made models. Their networks use the public API; their folders use fluidc's own saves."""
