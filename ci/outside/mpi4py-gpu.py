#!/usr/bin/env python3
"""Sends and reduces CuPy arrays and PyTorch tensors through mpi4py, on two ranks or more."""

import importlib
from collections.abc import Callable
from typing import Any

mpi = importlib.import_module("mpi4py.MPI")
world = mpi.COMM_WORLD
COUNTS = [2, 4096, 1 << 22]


def exercise(name: str, arange: Callable[[int], Any], synchronize: Callable[[], None]) -> None:
    """`arange` gives the floats from 0 on the GPU. MPI knows of no streams, hence `synchronize`."""
    rank, size = world.rank, world.size
    after, before = (rank + 1) % size, (rank - 1) % size

    def expect(what: str, got: Any, wanted: Any) -> None:
        if not bool((got == wanted).all()):
            print(f"FAILED on rank {rank}: {name} {what}: {got} is not {wanted}", flush=True)
            world.Abort(1)

    for count in COUNTS:
        base = arange(count) % 1021
        own, arrived, total, spaced = base + rank, base * 0, base * 0, base * 0 - 1
        every_other = mpi.FLOAT.Create_vector(count // 2, 1, 2).Commit()
        synchronize()
        world.Sendrecv(own, after, 0, arrived, before, 0)
        world.Allreduce(own, total, mpi.SUM)
        receive = world.Irecv([spaced, 1, every_other], before)
        mpi.Request.Waitall([receive, world.Isend([own, 1, every_other], after)])
        world.Allreduce(mpi.IN_PLACE, own, mpi.MAX)
        every_other.Free()
        expect("message", arrived, base + before)
        expect("sum", total, base * size + sum(range(size)))
        expect("strided message", spaced[::2], base[::2] + before)
        expect("gaps", spaced[1::2], -1)
        expect("maximum in place", own, base + size - 1)
    world.Barrier()
    if rank == 0:
        print(f"ok: {name}, {size} ranks, up to {COUNTS[-1]} floats", flush=True)


def main() -> None:
    library = mpi.Get_library_version().strip("\0")
    if not library.startswith("rankwire"):
        raise SystemExit(f"mpi4py runs on {library}; install our wheel or use --replace-mpi")
    cupy, torch = map(importlib.import_module, ["cupy", "torch"])
    exercise(
        f"CuPy {cupy.__version__}",
        lambda count: cupy.arange(count, dtype=cupy.float32),
        cupy.cuda.runtime.deviceSynchronize,
    )
    exercise(
        f"PyTorch {torch.__version__}",
        lambda count: torch.arange(count, dtype=torch.float32, device="cuda"),
        torch.cuda.synchronize,
    )


if __name__ == "__main__":
    main()
