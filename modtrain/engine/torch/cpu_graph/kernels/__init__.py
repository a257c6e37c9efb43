"""modtrain's own CPU kernels, and where in a CPU graph they take the place of ATen's."""
