! Uses mpif.h from fixed form. It is also built with MPICH's.
      program header
      implicit none
      include 'mpif.h'
      integer rank, n, e, total, op, which, got, length
      integer requests(2), status(MPI_STATUS_SIZE)
      integer(kind=MPI_ADDRESS_KIND) bound
      character*(MPI_MAX_LIBRARY_VERSION_STRING) version
      logical found
      external add
      call MPI_Init(e)
      call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
      call MPI_Comm_size(MPI_COMM_WORLD, n, e)
      call MPI_Op_create(add, .true., op, e)
      total = rank
      call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, op,
     &     MPI_COMM_WORLD, e)
      if (total .ne. n * (n - 1) / 2) stop 1
      requests(1) = MPI_REQUEST_NULL
      call MPI_Irecv(got, 1, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG,
     &     MPI_COMM_WORLD, requests(2), e)
      call MPI_Send(rank, 1, MPI_INTEGER, mod(rank + 1, n), 7,
     &     MPI_COMM_WORLD, e)
      call MPI_Waitany(2, requests, which, status, e)
      if (which .ne. 2 .or. requests(2) .ne. MPI_REQUEST_NULL) stop 2
      if (status(MPI_SOURCE) .ne. got .or. status(MPI_TAG) .ne. 7)
     &     stop 3
      call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, e)
      if (any(MPI_STATUSES_IGNORE .ne. 0)) stop 4
      call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, bound, found,
     &     e)
      if (.not. found .or. bound .ne. huge(0)) stop 5
      if (MPI_Wtick() .le. 0) stop 6
      call MPI_Get_library_version(version, length, e)
      if (len_trim(version) .ne. length) stop 7
      print *, trim(version)
      call MPI_Finalize(e)
      end

      subroutine add(in, inout, count, datatype)
      implicit none
      include 'mpif.h'
      integer count, datatype, in(count), inout(count)
      if (datatype .ne. MPI_INTEGER) stop 8
      inout = inout + in
      end
