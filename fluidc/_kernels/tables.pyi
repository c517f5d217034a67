# It only registers kernels.
