"""Writes interleaved columns of an HDF5 file from all ranks, and reads it back without MPI."""

import importlib
import sys

h5py, numpy, mpi = map(importlib.import_module, ["h5py", "numpy", "mpi4py.MPI"])
world = mpi.COMM_WORLD
whole = numpy.arange(500.0 * 8 * world.size).reshape(500, -1)
own = numpy.s_[:, world.rank :: world.size]

with h5py.File(sys.argv[1], "w", driver="mpio", comm=world) as file:
    file.create_dataset("independent", whole.shape, whole.dtype)[own] = whole[own]
    together = file.create_dataset("collective", whole.shape, whole.dtype, chunks=(64, 8))
    with together.collective:
        together[own] = whole[own]
world.Barrier()
with h5py.File(sys.argv[1], "r") as file:
    for name in ["independent", "collective"]:
        if not (file[name][:] == whole).all() or world.size == 1:
            raise SystemExit(f"the {name} dataset is wrong on {world.size} ranks")
