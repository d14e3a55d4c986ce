/* Prints what the ABI fixes. HEADER is the header, and CONSTANTS a SHOW for each constant. */
#include HEADER
#include <stddef.h>
#include <stdio.h>

#define SHOW(value) printf("%s = %lld in %zu bytes\n", #value, (long long)(value), sizeof(value));

int main(void) {
#include CONSTANTS
    SHOW(sizeof(MPI_Status)) SHOW(_Alignof(MPI_Status)) SHOW(offsetof(MPI_Status, MPI_SOURCE))
    SHOW(offsetof(MPI_Status, MPI_TAG)) SHOW(offsetof(MPI_Status, MPI_ERROR))
    SHOW((MPI_Aint)-1) SHOW((MPI_Count)-1) SHOW((MPI_Offset)-1)
}
