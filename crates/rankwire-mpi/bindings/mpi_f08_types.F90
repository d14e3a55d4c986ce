! The parts of the modules that have code or data. They have the names of MPICH's, since programs
! that gfortran has built for MPICH refer to those.

module mpi_f08_types
use, intrinsic :: iso_c_binding, only: c_int
implicit none
private :: c_int

#include "f08_handles.inc"

type, bind(C) :: MPI_Status
#ifdef MPICH_ABI
  integer(c_int) :: internal(2), MPI_SOURCE, MPI_TAG, MPI_ERROR
#else
  integer(c_int) :: MPI_SOURCE, MPI_TAG, MPI_ERROR, internal(5)
#endif
end type

interface MPI_Sizeof
  module procedure MPI_Sizeof_character
  module procedure MPI_Sizeof_logical
  module procedure MPI_Sizeof_xint8
  module procedure MPI_Sizeof_xint16
  module procedure MPI_Sizeof_xint32
  module procedure MPI_Sizeof_xint64
  module procedure MPI_Sizeof_xreal32
  module procedure MPI_Sizeof_xreal64
  module procedure MPI_Sizeof_xcomplex32
  module procedure MPI_Sizeof_xcomplex64
end interface

contains

#include "f08_operators.inc"

#define NAME MPI_Sizeof_character
#define ELEMENT character
#include "sizeof.inc"

#define NAME MPI_Sizeof_logical
#define ELEMENT logical
#include "sizeof.inc"

#define NAME MPI_Sizeof_xint8
#define ELEMENT integer(1)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xint16
#define ELEMENT integer(2)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xint32
#define ELEMENT integer(4)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xint64
#define ELEMENT integer(8)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xreal32
#define ELEMENT real(4)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xreal64
#define ELEMENT real(8)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xcomplex32
#define ELEMENT complex(4)
#include "sizeof.inc"

#define NAME MPI_Sizeof_xcomplex64
#define ELEMENT complex(8)
#include "sizeof.inc"

end module

module mpi_f08_compile_constants
use mpi_f08_types
implicit none
#include "f08_constants.inc"
end module
