! Declares BUFFER as an array section, if the compiler's descriptors are known.
#ifdef __GFORTRAN__
type(*), dimension(..), asynchronous :: BUFFER
#undef BUFFER
#else
#include "any_buffer.inc"
#endif
