"""Solves a Poisson problem whose answer is known, with MUMPS and with preconditioned CG."""

import importlib

petsc = importlib.import_module("petsc4py.PETSc")
SIDE = 40

matrix = petsc.Mat().createAIJ(SIDE * SIDE, nnz=5)
exact, load = matrix.createVecs()
for row in range(*matrix.getOwnershipRange()):
    x, y = divmod(row, SIDE)
    matrix[row, row] = 4
    for i, j in [(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)]:
        if 0 <= i < SIDE and 0 <= j < SIDE:
            matrix[row, i * SIDE + j] = -1
    exact[row] = row % 7
matrix.assemble()
exact.assemble()
matrix.mult(exact, load)

for method, preconditioner in [("preonly", "lu"), ("cg", "gamg")]:
    solver, found = petsc.KSP().create(), exact.duplicate()
    solver.setOperators(matrix)
    solver.setType(method)
    solver.setTolerances(rtol=1e-12)
    solver.getPC().setType(preconditioner)
    solver.getPC().setFactorSolverType("mumps")
    solver.solve(load, found)
    error = (found - exact).norm()
    if not error < 1e-7 or petsc.COMM_WORLD.size == 1:
        raise SystemExit(f"{preconditioner}: an error of {error} on {petsc.COMM_WORLD.size} ranks")
