#include <float.h>

#include "check.h"

int main(void) {
    start(MPI_THREAD_SINGLE);

    long double own = 1 + rank * LDBL_EPSILON, got;
    MPI_Allreduce(&own, &got, 1, MPI_LONG_DOUBLE, MPI_MAX, WORLD);
    CHECK(got == 1 + 2 * LDBL_EPSILON);
    own = -own;
    MPI_Allreduce(&own, &got, 1, MPI_LONG_DOUBLE, MPI_MAX, WORLD);
    CHECK(got == -1);
    own = rank ? LDBL_EPSILON : 1;
    MPI_Allreduce(&own, &got, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    CHECK(got == 1 + 2 * LDBL_EPSILON);

    /* (1 + i)(2 + i)(3 + i) */
    long double factor[2] = {rank + 1, 1}, product[2];
    MPI_Allreduce(factor, product, 1, MPI_C_LONG_DOUBLE_COMPLEX, MPI_PROD, WORLD);
    CHECK(product[0] == 0 && product[1] == 10);
    return MPI_Finalize();
}
