"""What a careful user would write without rankfold, given the true rank: Pymanopt's CG, and ScaledGD in NumPy.

Both take a problem as `measure(L, R)`, the observations of L @ R.T, and `adjoint(values)`, a dense or sparse matrix,
scaled so that adjoint(measure(L, R)) is L @ R.T on average. Both begin at the spectral start and return (L, R).
"""

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import svds


def stack_pair(A):
    """For a stack of matrices with N(0, 1/m) entries."""
    rows = A.reshape(len(A), -1)
    return lambda L, R: rows @ (L @ R.T).ravel(), lambda values: (values @ rows).reshape(A.shape[1:])


def entries_pair(X):
    """For a sparse matrix of observed entries. Returns `measure`, `adjoint` and y."""
    X = scipy.sparse.csr_array(X)
    rows, share = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr)), X.nnz / np.prod(X.shape)
    return (
        lambda L, R: np.einsum("ij,ij->i", L.take(rows, 0), R.take(X.indices, 0)),
        lambda values: scipy.sparse.csr_array((values / share, X.indices, X.indptr), shape=X.shape),
        X.data,
    )


def spectral_start(matrix, rank):
    u, s, vt = svds(matrix, rank, rng=0) if scipy.sparse.issparse(matrix) else np.linalg.svd(matrix)
    top = np.argsort(-s)[:rank]
    return u[:, top], s[top], vt[top]


def numpy_scaled_gd(measure, adjoint, y, rank, steps, step=0.5, watch=None):
    """`watch(L, R)` is called after each step, and stops the run by returning true."""
    u, s, vt = spectral_start(adjoint(y), rank)
    L, R = u * np.sqrt(s), vt.T * np.sqrt(s)
    for _ in range(steps):
        Z = adjoint(measure(L, R) - y)
        L, R = L - step * (Z @ R) @ np.linalg.inv(R.T @ R), R - step * (Z.T @ L) @ np.linalg.inv(L.T @ L)
        if watch and watch(L, R):
            break
    return L, R


class _Stop(Exception):
    pass


def pymanopt_cg(measure, adjoint, y, rank, steps, watch=None):
    """The cost and its hand-written gradient share one residual, so no point is measured twice."""
    import pymanopt

    back = adjoint(y)
    start = spectral_start(back, rank)
    scale = np.vdot(start[0], back @ start[2].T * start[1]) / np.vdot(measure(start[0] * start[1], start[2].T), y)
    manifold = pymanopt.manifolds.FixedRankEmbedded(*back.shape, rank)
    last = {"u": None, "taken": -1}

    def residual(u, s, vt):
        if last["u"] is not u:
            last.update(u=u, residual=measure(u * s, vt.T) - y)
        return last["residual"]

    @pymanopt.function.numpy(manifold)
    def cost(u, s, vt):
        return scale * np.vdot(residual(u, s, vt), residual(u, s, vt)) / 2

    # Projected directly: by way of the gradient in (u, s, vt), Pymanopt would divide by gaps between singular values.
    def gradient(point):
        u, s, vt = point
        last["taken"] += 1
        if last["taken"] and ((watch and watch(u * s, vt.T)) or last["taken"] >= steps):
            raise _Stop(u * s, vt.T)
        Z = adjoint(residual(u, s, vt))
        ZV, ZtU = Z @ vt.T, Z.T @ u
        core = u.T @ ZV
        return pymanopt.manifolds.fixed_rank._FixedRankTangentVector(ZV - u @ core, core, ZtU - vt.T @ core.T)

    problem = pymanopt.Problem(manifold, cost)
    problem._riemannian_gradient = gradient
    optimizer = pymanopt.optimizers.ConjugateGradient(
        max_iterations=steps + 2, min_gradient_norm=0, min_step_size=0, max_cost_evaluations=np.inf, verbosity=0
    )
    try:
        u, s, vt = optimizer.run(problem, initial_point=start).point
    except _Stop as stop:
        return stop.args
    return u * s, vt.T


def steps_to(error, truth, rival, *problem, most=2000):
    """The steps that a rival needs for this relative error, found off the clock; None if `most` are too few."""
    errors = []

    def watch(L, R):
        errors.append(np.linalg.norm(L @ R.T - truth) / np.linalg.norm(truth))
        return not error < errors[-1] < 1e6

    rival(*problem, most, watch=watch)
    return len(errors) if errors[-1] <= error else None
