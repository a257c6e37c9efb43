// The sizes of a two-dimensional convolution.

#pragma once

struct Geometry {
    long images, height, width, channels;
    long out_height, out_width, filters;
    long window_height, window_width, stride_y, stride_x, pad_y, pad_x;
    long band_height;  // In rows of the output.
};
