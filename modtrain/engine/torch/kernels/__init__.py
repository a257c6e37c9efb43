"""modtrain's own CPU kernels, and where on a tape they take the place of ATen's."""
