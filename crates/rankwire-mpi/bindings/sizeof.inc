! Defines NAME, which is MPI_Sizeof for the type ELEMENT.
subroutine NAME(x, size, ierror)
  ELEMENT, dimension(..), intent(in) :: x
  integer, intent(out) :: size
  integer, optional, intent(out) :: ierror
  size = storage_size(x) / 8
  if (present(ierror)) ierror = 0
end subroutine
#undef NAME
#undef ELEMENT
