! Uses the module mpi_f08, with array sections as buffers.
program sections
  use mpi_f08
  implicit none
  integer, asynchronous :: mine(6, 5), got(6, 5)
  integer :: theirs(6, 5), expected(6, 5), flat(9), rank, n, next, previous, i, code, class
  type(MPI_Request) :: requests(2)
  type(MPI_Status) :: status

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, n)
  next = mod(rank + 1, n)
  previous = mod(rank + n - 1, n)
  mine = reshape([(100 * rank + i, i = 1, 30)], [6, 5])
  theirs = mine + 100 * (previous - rank)

  ! A row arrives backwards, after the calls have returned.
  got = 0
  expected = 0
  call MPI_Irecv(got(6, 5:1:-1), 5, MPI_INTEGER, previous, 0, MPI_COMM_WORLD, requests(1))
  call MPI_Barrier(MPI_COMM_WORLD)
  call MPI_Isend(mine(2, :), 5_MPI_COUNT_KIND, MPI_INTEGER, next, 0, MPI_COMM_WORLD, requests(2))
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE)
  expected(6, 5:1:-1) = theirs(2, :)
  if (any(got /= expected) .or. any(requests /= MPI_REQUEST_NULL)) stop 1

  ! The count ends within a column.
  flat = 0
  call MPI_Sendrecv(mine(::2, ::2), 7, MPI_INTEGER, next, 3, flat, 9, MPI_INTEGER, previous, 3, &
                    MPI_COMM_WORLD, status)
  call MPI_Get_count(status, MPI_INTEGER, i)
  if (i /= 7 .or. status%MPI_TAG /= 3 .or. any(flat(:7) /= reshape(theirs(::2, ::2), [7]))) stop 2

  ! The two sections have one datatype and different strides.
  got = 0
  expected = 0
  call MPI_Allreduce(mine(1, 1:3), got(1:5:2, 2), 3, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD)
  expected(1:5:2, 2) = mine(1, 1:3) + 100 * (n - 1 - rank)
  if (any(got /= expected)) stop 3

  ! A gap may change while a collective is under way.
  got = mine
  expected = mine
  call MPI_Iallreduce(MPI_IN_PLACE, got(1, :), 5, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD, requests(1))
  call MPI_Iallgather(mine(2, 1:3:2), 2, MPI_INTEGER, got(3:5:2, :n), 2, MPI_INTEGER, MPI_COMM_WORLD, requests(2))
  got(2, :) = -1
  call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE)
  expected(1, :) = mine(1, :) + 100 * (n - 1 - rank)
  expected(2, :) = -1
  do i = 1, n
    expected(3:5:2, i) = mine(2, 1:3:2) + 100 * (i - 1 - rank)
  end do
  if (any(got /= expected)) stop 5

  ! Each start of a persistent collective reads the section anew.
  call MPI_Allreduce_init(got(4, :), got(6, :), 5, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, MPI_INFO_NULL, requests(1))
  do i = 1, 3
    got(4, :) = i * [1, 2, 3, 4, 5]
    call MPI_Start(requests(1))
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE)
    if (any(got(6, :) /= n * got(4, :))) stop 6
  end do
  call MPI_Request_free(requests(1))

  ! An item that spans two elements would have a gap inside it.
  call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN)
  call MPI_Irecv(got(1, :), 2, MPI_INTEGER8, previous, 0, MPI_COMM_WORLD, requests(1), code)
  call MPI_Error_class(code, class)
  if (class /= MPI_ERR_UNSUPPORTED_OPERATION) stop 4
  call MPI_Finalize()
end program
