//! Says what a pointer is: host, CUDA or Level Zero memory.
