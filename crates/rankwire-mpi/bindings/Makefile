# Builds MPICH's ABI and Fortran's bindings. ci/dist runs it in a folder that holds these files, the
# build script's, and libmpi_abi.so.1. With an empty FC, all but the Fortran modules is built.

OPTIMIZE = -O2
COMPILE = $(CC) $(OPTIMIZE) -Wall -fPIC -fno-plt -fno-semantic-interposition -c
# The old kind of run path, which LD_LIBRARY_PATH cannot override with another libmpi_abi.so.1.
LINK = $(CC) -shared -pthread -Wl,-soname,$@ -Wl,-z,defs -Wl,--disable-new-dtags -Wl,-rpath,'$$ORIGIN:$$ORIGIN/..' -o $@
MPICH = -DMPICH_ABI
TYPES = $(if $(FC),%/mpi_f08_types.o)

all: libmpi.so.12 libmpifort.so.12 librankwire_fortran.so.1 mpif.h $(if $(FC),standard/mpi.mod standard/mpi_f08.mod)

mpich.o: mpich.c wrapper.h $(wildcard mpich_*.h) rankwire_mpi.h
	$(COMPILE) $<

%/fortran.o: fortran.c wrapper.h $(wildcard fortran_*.h) %/mpi.h
	$(COMPILE) -I$* $(if $(filter mpich,$*),$(MPICH)) $< -o $@

# Compilers agree only on writing modules to the current folder.
%/mpi_f08_types.o: mpi_f08_types.F90 sizeof.inc f08_handles.inc f08_operators.inc %/f08_constants.inc
	cd $* && $(FC) $(OPTIMIZE) -fPIC -I. -I.. $(if $(filter mpich,$*),$(MPICH)) -c ../$<

# These hold only interfaces, so their objects are not needed.
standard/%.mod: %.F90 $(wildcard *.inc) standard/constants.inc standard/mpi_f08_types.o
	cd standard && $(FC) -I. -I.. -c ../$< && touch $*.mod

mpif.h: standard/constants.inc addresses.inc callbacks.inc functions.inc
	cat $^ >$@

# It is never unloaded, since libmpi_abi.so.1 keeps pointers to its functions.
libmpi.so.12: mpich.o libmpi_abi.so.1
	$(LINK) -Wl,-z,nodelete $^

libmpifort.so.12: mpich/fortran.o $(subst %,mpich,$(TYPES)) libmpi.so.12 libmpi_abi.so.1
	$(LINK) $^

librankwire_fortran.so.1: standard/fortran.o $(subst %,standard,$(TYPES)) libmpi_abi.so.1
	$(LINK) $^

.SECONDARY:
