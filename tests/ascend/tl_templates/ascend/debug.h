// The kernels print nothing, so the stand-in for this header is empty.
