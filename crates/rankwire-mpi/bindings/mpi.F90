module mpi
use mpi_f08_types
implicit none

#include "constants.inc"
#include "addresses.inc"
#include "callbacks.inc"
#include "mpi_interfaces.inc"

interface
subroutine MPI_F_sync_reg(buf)
#define BUFFER buf
#include "any_buffer.inc"
end subroutine
end interface

end module
