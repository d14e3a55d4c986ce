#ifdef __GFORTRAN__
#define WITH_BUFFER(address, descriptor) descriptor
#define TAKES_SECTIONS .true.
#else
#define WITH_BUFFER(address, descriptor) address
#define TAKES_SECTIONS .false.
#endif

module mpi_f08
use, intrinsic :: iso_c_binding, only: c_char, c_int, c_ptr
use mpi_f08_compile_constants
implicit none
private :: c_char, c_int

logical, parameter :: MPI_SUBARRAYS_SUPPORTED = TAKES_SECTIONS
logical, parameter :: MPI_ASYNC_PROTECTS_NONBLOCKING = TAKES_SECTIONS

! The constants that are told by their addresses. They are defined in fortran.c.
integer(c_int), bind(C, name="MPIR_F08_MPI_BOTTOM") :: MPI_BOTTOM
integer(c_int), bind(C, name="MPIR_F08_MPI_IN_PLACE") :: MPI_IN_PLACE
type(MPI_Status), bind(C, name="MPIR_F08_MPI_STATUS_IGNORE_OBJ") :: MPI_STATUS_IGNORE
type(MPI_Status), bind(C, name="MPIR_F08_MPI_STATUSES_IGNORE_OBJ") :: MPI_STATUSES_IGNORE(1)
integer(c_int), bind(C, name="__mpi_f08_link_constants_MOD_mpi_unweighted") :: MPI_UNWEIGHTED(1)
integer(c_int), bind(C, name="__mpi_f08_link_constants_MOD_mpi_weights_empty") :: MPI_WEIGHTS_EMPTY(1)
integer(c_int), bind(C, name="__mpi_f08_link_constants_MOD_mpi_buffer_automatic") :: MPI_BUFFER_AUTOMATIC
integer(c_int), bind(C, name="__mpi_f08_link_constants_MOD_mpi_errcodes_ignore") :: MPI_ERRCODES_IGNORE(1)
character(kind=c_char), bind(C, name="__mpi_f08_link_constants_MOD_mpi_argv_null") :: MPI_ARGV_NULL(1)
character(kind=c_char), bind(C, name="__mpi_f08_link_constants_MOD_mpi_argvs_null") :: MPI_ARGVS_NULL(1, 1)

abstract interface
  subroutine MPI_User_function(invec, inoutvec, len, datatype)
    import
    type(c_ptr), value :: invec, inoutvec
    integer :: len
    type(MPI_Datatype) :: datatype
  end subroutine
  subroutine MPI_User_function_c(invec, inoutvec, len, datatype)
    import
    type(c_ptr), value :: invec, inoutvec
    integer(kind=8) :: len
    type(MPI_Datatype) :: datatype
  end subroutine
  subroutine MPI_Comm_copy_attr_function(old, keyval, extra_state, value_in, value_out, flag, ierror)
    import
    type(MPI_Comm) :: old
    integer :: keyval, ierror
    integer(kind=8) :: extra_state, value_in, value_out
    logical :: flag
  end subroutine
  subroutine MPI_Comm_delete_attr_function(object, keyval, attribute_val, extra_state, ierror)
    import
    type(MPI_Comm) :: object
    integer :: keyval, ierror
    integer(kind=8) :: attribute_val, extra_state
  end subroutine
  subroutine MPI_Type_copy_attr_function(old, keyval, extra_state, value_in, value_out, flag, ierror)
    import
    type(MPI_Datatype) :: old
    integer :: keyval, ierror
    integer(kind=8) :: extra_state, value_in, value_out
    logical :: flag
  end subroutine
  subroutine MPI_Type_delete_attr_function(object, keyval, attribute_val, extra_state, ierror)
    import
    type(MPI_Datatype) :: object
    integer :: keyval, ierror
    integer(kind=8) :: attribute_val, extra_state
  end subroutine
  subroutine MPI_Win_copy_attr_function(old, keyval, extra_state, value_in, value_out, flag, ierror)
    import
    type(MPI_Win) :: old
    integer :: keyval, ierror
    integer(kind=8) :: extra_state, value_in, value_out
    logical :: flag
  end subroutine
  subroutine MPI_Win_delete_attr_function(object, keyval, attribute_val, extra_state, ierror)
    import
    type(MPI_Win) :: object
    integer :: keyval, ierror
    integer(kind=8) :: attribute_val, extra_state
  end subroutine
  subroutine MPI_Comm_errhandler_function(object, error_code)
    import
    type(MPI_Comm) :: object
    integer :: error_code
  end subroutine
  subroutine MPI_File_errhandler_function(object, error_code)
    import
    type(MPI_File) :: object
    integer :: error_code
  end subroutine
  subroutine MPI_Session_errhandler_function(object, error_code)
    import
    type(MPI_Session) :: object
    integer :: error_code
  end subroutine
  subroutine MPI_Win_errhandler_function(object, error_code)
    import
    type(MPI_Win) :: object
    integer :: error_code
  end subroutine
  subroutine MPI_Grequest_query_function(extra_state, status, ierror)
    import
    integer(kind=8) :: extra_state
    type(MPI_Status) :: status
    integer :: ierror
  end subroutine
  subroutine MPI_Grequest_free_function(extra_state, ierror)
    import
    integer(kind=8) :: extra_state
    integer :: ierror
  end subroutine
  subroutine MPI_Grequest_cancel_function(extra_state, complete, ierror)
    import
    integer(kind=8) :: extra_state
    logical :: complete
    integer :: ierror
  end subroutine
  subroutine MPI_Datarep_extent_function(datatype, extent, extra_state, ierror)
    import
    type(MPI_Datatype) :: datatype
    integer(kind=8) :: extent, extra_state
    integer :: ierror
  end subroutine
  subroutine MPI_Datarep_conversion_function(userbuf, datatype, count, filebuf, position, extra_state, ierror)
    import
    type(c_ptr), value :: userbuf, filebuf
    type(MPI_Datatype) :: datatype
    integer :: count
    integer(kind=8) :: position, extra_state
    integer :: ierror
  end subroutine
  subroutine MPI_Datarep_conversion_function_c(userbuf, datatype, count, filebuf, position, extra_state, ierror)
    import
    type(c_ptr), value :: userbuf, filebuf
    type(MPI_Datatype) :: datatype
    integer(kind=8) :: count
    integer(kind=8) :: position, extra_state
    integer :: ierror
  end subroutine
end interface

#include "callbacks.inc"
#include "f08_interfaces.inc"

interface MPI_F_sync_reg
subroutine WITH_BUFFER(MPI_F_sync_reg_f08, MPI_F_sync_reg_f08ts)(buf)
#define BUFFER buf
#include "f08_buffer.inc"
end subroutine
end interface

end module
