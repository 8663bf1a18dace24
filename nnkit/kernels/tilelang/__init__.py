"""TileLang kernels: one body for the ascend, cuda and cpu dialects."""
