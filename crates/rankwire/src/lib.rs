//! MPI-like messages for host, CUDA and Level Zero buffers.
