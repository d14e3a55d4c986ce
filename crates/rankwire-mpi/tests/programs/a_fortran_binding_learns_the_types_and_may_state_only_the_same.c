/* Ranks: 1 */
#include "check.h"

int main(void) {
    MPI_Info facts;
    char value[8];
    int room = sizeof value, is_set, bytes, yes = 7, no = 7;
    MPI_Abi_get_fortran_info(&facts);
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    MPI_Info_get_string(facts, "mpi_double_precision_size", &room, value, &is_set);
    MPI_Type_size(MPI_DOUBLE_PRECISION, &bytes);
    CHECK(is_set && atoi(value) == bytes && !MPI_Abi_set_fortran_info(facts));
    MPI_Info_set(facts, "mpi_integer_size", "8");
    CHECK(class_of(MPI_Abi_set_fortran_info(facts)) == MPI_ERR_ABI);
    CHECK(!MPI_Abi_get_fortran_booleans(4, &yes, &no, &is_set) && is_set && yes == 1 && no == 0);
    CHECK(!MPI_Abi_set_fortran_booleans(4, &yes, &no));
    yes = -1;
    CHECK(class_of(MPI_Abi_set_fortran_booleans(4, &yes, &no)) == MPI_ERR_ABI);
    CHECK(class_of(MPI_Abi_get_fortran_booleans(3, &yes, &no, &is_set)) == MPI_ERR_ARG);
    return MPI_Finalize();
}
