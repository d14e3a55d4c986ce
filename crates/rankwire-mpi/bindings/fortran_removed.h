/* MPI 3 removed these, and much Fortran still calls them. Their addresses are default integers. */

ALIAS(mpi_errhandler_create_, pmpi_comm_create_errhandler_);
ALIAS(mpi_errhandler_get_, pmpi_comm_get_errhandler_);
ALIAS(mpi_errhandler_set_, pmpi_comm_set_errhandler_);

/* Only the low bits fit, which is enough for the difference of two addresses in one object. */
void mpi_address_(void *location, int *address, int *ierror) {
    *address = (int)(intptr_t)buffer_in(location), *ierror = MPI_SUCCESS;
}

static void narrow_bounds(MPI_Fint *datatype, int lbs, int extents, int *sum, int *ierror) {
    MPI_Aint lb = 0, extent = 0;
    pmpi_type_get_extent_(datatype, &lb, &extent, ierror);
    MPI_Aint wide = lbs * lb + extents * extent;
    *sum = wide == (int)wide ? wide : MPI_UNDEFINED;
}

void mpi_type_extent_(MPI_Fint *datatype, int *extent, int *ierror) { narrow_bounds(datatype, 0, 1,
        extent, ierror); }
void mpi_type_lb_(MPI_Fint *datatype, int *lb, int *ierror) { narrow_bounds(datatype, 1, 0, lb,
                                                                            ierror); }
void mpi_type_ub_(MPI_Fint *datatype, int *ub, int *ierror) { narrow_bounds(datatype, 1, 1, ub,
                                                                            ierror); }

void mpi_type_hvector_(int *count, int *length, int *stride, MPI_Fint *old, MPI_Fint *new,
                       int *ierror) {
    pmpi_type_create_hvector_(count, length, &(MPI_Aint){*stride}, old, new, ierror);
}

void mpi_type_hindexed_(int *count, int *lengths, int *offsets, MPI_Fint *old, MPI_Fint *new,
                        int *ierror) {
    COPY_IN(MPI_Aint, offsets, offsets, *count, offsets[i]);
    pmpi_type_create_hindexed_(count, lengths, offsets_c, old, new, ierror);
}

void mpi_type_struct_(int *count, int *lengths, int *offsets, MPI_Fint *types, MPI_Fint *new,
                      int *ierror) {
    COPY_IN(MPI_Aint, offsets, offsets, *count, offsets[i]);
    pmpi_type_create_struct_(count, lengths, offsets_c, types, new, ierror);
}
