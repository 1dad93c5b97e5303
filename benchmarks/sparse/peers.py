"""GTSAM, Ceres and SciPy at their default tolerances. Building their problems is not timed."""

import ctypes
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize
import threadpoolctl
from jax.flatten_util import ravel_pytree
from scipy import sparse

from benchmarks.sparse.problems import Problem


class Run(NamedTuple):
    seconds: float
    cost: float
    steps: int


def with_gtsam(problem: Problem) -> Callable[[], Run]:
    import gtsam

    graph, start, batch = gtsam.NonlinearFactorGraph(), gtsam.Values(), problem.batch
    options = gtsam.LevenbergMarquardtParams()
    if problem.kind == "bundle":
        # With its own preset, GTSAM is still 10% above the minimum of Ladybug after 100 steps.
        options = gtsam.LevenbergMarquardtParams.CeresDefaults()
        # GTSAM's cameras look along +z, and those of BAL along −z.
        flip, point = np.diag([1.0, -1, -1]), gtsam.symbol_shorthand.P
        for key, camera in enumerate(problem.start["cameras"]):
            turn = gtsam.Rot3(flip @ gtsam.Rot3.Rodrigues(camera[:3]).matrix())
            pose = gtsam.Pose3(turn, flip @ camera[3:6]).inverse()
            start.insert(
                key, gtsam.PinholeCameraCal3Bundler(pose, gtsam.Cal3Bundler(*camera[6:], 0, 0))
            )
        for key, place in enumerate(problem.start["points"]):
            start.insertPoint3(point(key), place)
        noise = gtsam.noiseModel.Unit.Create(2)
        for i, j, pixel in zip(batch["camera"], batch["point"], batch["pixel"], strict=True):
            graph.add(gtsam.GeneralSFMFactorCal3Bundler(pixel * [1, -1], noise, int(i), point(j)))
    else:
        is_flat = problem.kind == "2d"
        factor = gtsam.BetweenFactorPose2 if is_flat else gtsam.BetweenFactorPose3
        order = [0, 1, 2] if is_flat else [3, 4, 5, 0, 1, 2]

        def as_pose(row: np.ndarray):
            if is_flat:
                return gtsam.Pose2(*row)
            unit = np.roll(row[3:], 1) / np.linalg.norm(row[3:])
            return gtsam.Pose3(gtsam.Rot3.Quaternion(*unit), row[:3])

        for key, row in enumerate(np.concatenate([batch["first"], problem.start])):
            start.insert(key, as_pose(row))
        for i, j, row, root in zip(*map(batch.get, ("i", "j", "measured", "root")), strict=True):
            noise = gtsam.noiseModel.Gaussian.Information(root[:, order].T @ root[:, order])
            graph.add(factor(int(i), int(j), as_pose(row), noise))
        prior = gtsam.PriorFactorPose2 if is_flat else gtsam.PriorFactorPose3
        noise = gtsam.noiseModel.Isotropic.Sigma(len(order), 1e-3)
        graph.add(prior(0, as_pose(batch["first"][0]), noise))

    def run() -> Run:
        began = time.perf_counter()
        optimizer = gtsam.LevenbergMarquardtOptimizer(graph, start, options)
        optimizer.optimize()
        return Run(time.perf_counter() - began, optimizer.error(), optimizer.iterations())

    return run


def built_ceres(prefix: Path, folder: Path) -> ctypes.CDLL:
    """Compile ceres_peer.cc against the Ceres that is installed under `prefix`."""
    source, library = Path(__file__).with_name("ceres_peer.cc"), folder / "ceres_peer.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(parents=True, exist_ok=True)
        flags = [
            "-O3",
            "-DNDEBUG",
            "-DGLOG_USE_GLOG_EXPORT",
            "-std=c++17",
            "-march=native",
            "-shared",
            "-fPIC",
        ]
        paths = [f"-I{prefix}/include", f"-I{prefix}/include/eigen3", f"-L{prefix}/lib"]
        links = [f"-Wl,-rpath,{prefix}/lib", "-lceres", "-lglog"]
        subprocess.run(["g++", *flags, *paths, source, "-o", library, *links], check=True)
    return ctypes.CDLL(str(library))


def with_ceres(library: ctypes.CDLL, threads: int, problem: Problem) -> Callable[[], Run]:
    def run() -> Run:
        batch, results = problem.batch, np.zeros(3)
        if problem.kind == "bundle":
            first, second = (problem.start[key].copy() for key in ("cameras", "points"))
            i, j, data, roots = batch["camera"], batch["point"], batch["pixel"], results
        else:
            first = second = np.concatenate([batch["first"], problem.start])
            i, j, data, roots = map(batch.get, ("i", "j", "measured", "root"))
        arrays = [i.astype(np.intc), j.astype(np.intc), first, second, data, roots]
        pointers = [np.ascontiguousarray(array).ctypes for array in arrays]
        with threadpoolctl.threadpool_limits(threads):
            library.solve(first.shape[1], len(i), *pointers, threads, results.ctypes)
        return Run(results[0], results[1], int(results[2]))

    return run


def with_scipy(seconds: float, problem: Problem) -> Callable[[], Run]:
    """Follow SciPy's cookbook, on the compiled function, for at most this long."""
    (start, unravel), batch = ravel_pytree(problem.start), problem.batch
    fn = jax.jit(lambda x: problem.residuals(unravel(x), batch).ravel())
    places = jax.tree.map(np.asarray, unravel(np.arange(start.size, dtype=float)))
    if problem.kind == "bundle":
        read = places["cameras"][batch["camera"]], places["points"][batch["point"]]
    else:
        places = np.concatenate([np.full_like(batch["first"], -1), places])
        read = places[batch["i"]], places[batch["j"]]
    count = fn(start).size
    columns = np.repeat(np.hstack(read).astype(int), count // len(read[0]), axis=0)
    entries = np.nonzero(columns >= 0)[0], columns[columns >= 0]
    pattern = sparse.csr_array((np.ones(len(entries[0])), entries), (count, start.size))

    def run() -> Run:
        began = time.perf_counter()

        def watch(_: np.ndarray) -> None:
            if time.perf_counter() - began > seconds:
                raise StopIteration

        options = {"jac_sparsity": pattern, "x_scale": "jac", "callback": watch}
        fit = scipy.optimize.least_squares(lambda x: np.array(fn(x)), np.array(start), **options)
        return Run(time.perf_counter() - began, fit.cost, fit.njev)

    return run
