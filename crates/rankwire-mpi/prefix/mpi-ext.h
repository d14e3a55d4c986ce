/* Programs written for Open MPI look here for the MPIX_ extensions, which mpi.h declares. */
#include "mpi.h"
