! Uses the module mpi for strings, attributes, logicals and buffers of several types.
program with_module
  use mpi
  implicit none
  integer :: e, info, key, copy, grid, length, bytes, dims(1), coords(1), n
  integer(kind=MPI_ADDRESS_KIND) :: value
  character(len=12) :: text
  logical :: found, periods(1)
  complex(8) :: numbers(2, 2)

  call MPI_Init(e)
  call MPI_Info_create(info, e)
  call MPI_Info_set(info, ' key ', ' two words  ', e)
  length = len(text)
  call MPI_Info_get_string(info, 'key', length, text, found, e)
  if (.not. found .or. text /= 'two words' .or. length /= 9) stop 1
  call MPI_Info_get(info, 'other', 12, text, found, e)
  if (found .or. text /= 'two words') stop 2

  call MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, key, 0_MPI_ADDRESS_KIND, e)
  call MPI_Comm_set_attr(MPI_COMM_WORLD, key, -2_MPI_ADDRESS_KIND**40, e)
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, e)
  call MPI_Comm_get_attr(copy, key, value, found, e)
  if (.not. found .or. value /= -2_MPI_ADDRESS_KIND**40) stop 3

  call MPI_Comm_size(comm=copy, size=n, ierror=e)
  call MPI_Cart_create(copy, 1, [n], [.true.], .false., grid, e)
  call MPI_Cart_get(grid, 1, dims, periods, coords, e)
  if (dims(1) /= n .or. .not. periods(1)) stop 4
  numbers = (1, 2)
  call MPI_Allreduce(MPI_IN_PLACE, numbers, 4, MPI_DOUBLE_COMPLEX, MPI_SUM, grid, e)
  call MPI_Bcast(text, 12, MPI_CHARACTER, 0, grid, e)
  call MPI_Sizeof(numbers, bytes, e)
  if (any(numbers /= n * (1, 2)) .or. bytes /= 16) stop 5
  call MPI_Finalize(e)
end program
