"""The forecaster: from a table of readings to the quantiles of the next ones."""
