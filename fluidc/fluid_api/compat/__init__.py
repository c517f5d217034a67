"""What old Fluid programs expect beyond the core: import paths, `paddle`, and the predictor."""
