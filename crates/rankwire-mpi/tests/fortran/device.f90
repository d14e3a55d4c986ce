! Passes sections of device arrays. The test driver's memory faults if the CPU touches it.
program device
  use, intrinsic :: iso_c_binding
  use mpi_f08
  implicit none
  interface
    type(c_ptr) function device_integers(count) bind(C)
      import
      integer(c_int), value :: count
    end function
  end interface
  integer, pointer :: field(:, :)
  integer :: mine(6, 5), expected(6, 5), rank, n, previous, i
  type(MPI_Request) :: requests(2)

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, n)
  previous = mod(rank + n - 1, n)
  call c_f_pointer(device_integers(30), field, [6, 5])
  mine = reshape([(100 * rank + i, i = 1, 30)], [6, 5])
  expected = mine
  expected(1, :) = mine(5, :) + 100 * (previous - rank)
  expected(3, :) = mine(3, :) + 100 * (n - 1 - rank)

  call MPI_Sendrecv(mine, 30, MPI_INTEGER, 0, 0, field, 30, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE)
  call MPI_Irecv(field(1, :), 5, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, requests(1))
  call MPI_Isend(field(5, :), 5, MPI_INTEGER, mod(rank + 1, n), 0, MPI_COMM_WORLD, requests(2))
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE)
  call MPI_Allreduce(MPI_IN_PLACE, field(3, :), 5, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD)
  call MPI_Sendrecv(field, 30, MPI_INTEGER, 0, 0, mine, 30, MPI_INTEGER, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE)
  if (any(mine /= expected)) stop 1
  call MPI_Finalize()
end program
