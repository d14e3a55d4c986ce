! Declares BUFFER as the address of anything.
#ifdef __GFORTRAN__
!GCC$ ATTRIBUTES NO_ARG_CHECK :: BUFFER
#elif defined(__INTEL_COMPILER)
!DEC$ ATTRIBUTES NO_ARG_CHECK :: BUFFER
#else
!DIR$ IGNORE_TKR BUFFER
#endif
integer :: BUFFER(*)
#undef BUFFER
