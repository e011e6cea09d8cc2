"""`periodic_neighbors`, against ASE's neighbor list."""

import itertools

import ase.build
import ase.data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ase.neighborlist import primitive_neighbor_list
from backends import CPU, CUDA, NARROW_CPU
from helpers import assert_close, assert_same_bits
from jax.test_util import check_grads

import jaxknn

MOST, FAR = 2**31 - 1, 2.0**60


def search(backend, points, cell, radius, k, **arrays):
    def function(points, cell, radius, arrays, **options):
        return jaxknn.periodic_neighbors(points, cell, radius, k, **arrays, **options)

    return backend.run(function, np.asarray(points), np.asarray(cell), radius, arrays)


def assert_as_ase(found, points, cells, radius, periodic, ids):
    assert found.counts.max() <= found.indices.shape[-1]
    want = []
    for number, (cell, flags) in enumerate(zip(cells, periodic, strict=True)):
        own = np.flatnonzero(ids == number)
        i, j, shifts = primitive_neighbor_list(
            "ijS", flags, cell.astype(float), points[own].astype(float), radius
        )
        want += np.column_stack([own[i], own[j], shifts]).tolist()
    i, slot = np.nonzero(found.indices >= 0)
    j, shifts = found.indices[i, slot], found.shifts[i, slot]
    assert sorted(np.column_stack([i, j, shifts]).tolist()) == sorted(want)
    np.testing.assert_array_equal(found.counts, np.bincount(i, minlength=len(points)))
    order = np.lexsort([*shifts.T[::-1], j, found.distances[i, slot], i])
    np.testing.assert_array_equal(order, np.arange(len(i)))
    vectors = points[j] - points[i].astype(float) + np.einsum("na,nab->nb", shifts, cells[ids[i]])
    tolerance = 200 * np.finfo(points.dtype).eps
    np.testing.assert_allclose(found.vectors[i, slot], vectors, atol=tolerance)
    np.testing.assert_allclose(
        found.distances[i, slot], np.linalg.norm(vectors, axis=-1), atol=tolerance
    )
    empty = found.indices < 0
    assert (found.distances[empty] == FAR).all()
    assert not found.shifts[empty].any() and not found.vectors[empty].any()


def elemental_crystals():
    structures = "fcc", "bcc", "hcp", "diamond", "sc", "bct", "rhombohedral", "orthorhombic"
    return [
        ase.build.bulk(symbol)
        for symbol, state in zip(ase.data.chemical_symbols, ase.data.reference_states, strict=True)
        if state and state["symmetry"] in structures and state.get("basis", True) is not None
    ]


def random_crystals(seed, dtype, atoms=6):
    """Slanted and of either hand, with every mix of periodic axes, and atoms outside the cell."""
    random = np.random.default_rng(seed)
    periodic = np.array(list(itertools.product([False, True], repeat=3)))
    cells = (np.eye(3) + random.uniform(-0.4, 0.4, (8, 3, 3))) * random.uniform(2, 5, (8, 3, 1))
    cells[::3, 0] *= -1
    ids = random.integers(-1, 9, 10 * atoms)
    spread = np.where(periodic[ids % 8], 3, 0.6)
    points = np.einsum("na,nab->nb", random.uniform(-spread, spread), cells[ids % 8])
    return points.astype(dtype), cells.astype(dtype), periodic, ids


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_elemental_crystal_in_one_call(backend, dtype):
    crystals = elemental_crystals()
    assert len(crystals) > 60
    points = np.concatenate([x.positions for x in crystals]).astype(dtype)
    cells = np.stack([x.cell.array for x in crystals]).astype(dtype)
    ids = np.repeat(np.arange(len(crystals)), [len(x) for x in crystals])
    with jax.enable_x64(dtype == "float64"):
        found = search(backend, points, cells, 5.0, 96, segment_ids=ids)
    assert found.vectors.dtype == found.distances.dtype == dtype
    assert_as_ase(found, points, cells, 5.0, np.ones((len(cells), 3), bool), ids)


@pytest.mark.parametrize(("seed", "dtype"), [*enumerate(["float32", "float64"] * 2)])
def test_random_cells(backend, seed, dtype):
    points, cells, periodic, ids = random_crystals(seed, dtype)
    with jax.enable_x64(dtype == "float64"):
        found = search(backend, points, cells, 3.5, 128, periodic=periodic, segment_ids=ids)
    assert_as_ase(found, points, cells, 3.5, periodic, ids)


@pytest.mark.parametrize(
    ("cell", "count", "radius"),
    [
        (np.diag([0.31, 0.43, 0.37]), 1, 1.2),
        ([[2, 0, 0], [37, 2, 0], [-11, 5, 2]], 3, 2.1),
        ([[14, 0, 0], [5, 13, 0], [-4, 3, 15]], 1100, 1.5),
    ],
    ids=["tiny", "skewed", "large"],
)
def test_shapes_of_cell(backend, cell, count, radius):
    cell = np.float32(cell)
    points = (np.random.default_rng(0).random((count, 3)) @ cell).astype("f")
    found = search(backend, points, cell, radius, 160 if count == 1 else 24)
    assert_as_ase(found, points, cell[None], radius, np.ones((1, 3), bool), np.zeros(count, int))


def test_small_cases(backend):
    cell = np.float32([[10, 0], [5, 8.66]])
    found = search(backend, [[0, 0], 0.95 * cell[1]], cell, 1.0, 2)
    np.testing.assert_allclose(found.distances, [[0.5, FAR]] * 2, rtol=1e-4)
    assert found.shifts[:, 0].tolist() == [[0, -1], [0, 1]]
    assert search(backend, [[0] * 3, [1.5] * 3], 3 * np.eye(3), 2.8, 9).counts.tolist() == [8, 8]
    line = search(backend, [[0.25]], [[1.0]], 2.0, 5)  # the radius itself counts
    assert line.shifts[0, :, 0].tolist() == [-1, 1, -2, 2, 0]
    assert line.indices.tolist() == [[0, 0, 0, 0, -1]]
    assert search(backend, np.zeros((0, 2)), cell, 1.0, 2).vectors.shape == (0, 2, 2)
    assert search(backend, [[0.0]], [[1.0]], 2.0, 0).counts.tolist() == [4]
    huge = search(backend, [[-1.0], [1.0]], [[1e30]], 3.0, 2)
    assert huge.distances.tolist() == [[2, FAR]] * 2


def test_overflow_keeps_the_nearest_and_the_count(backend):
    few, every = (search(backend, np.zeros((1, 3)), np.eye(3), 4.5, k) for k in (10, 400))
    assert few.counts.tolist() == every.counts.tolist() == [388]
    np.testing.assert_array_equal(few.shifts, every.shifts[:, :10])


def test_far_and_invalid_points(backend):
    points = np.float32([[0.5], [4 * 1000 + 1], [4.0 * 2**21], [np.nan], [np.inf]])
    found = search(backend, points, [[4.0]], 1.0, 2)
    assert found.indices[:, 0].tolist() == [1, 0, -1, -1, -1]
    assert found.shifts[:2, 0, 0].tolist() == [-1000, 1000]
    assert found.vectors[:2, 0, 0].tolist() == [0.5, -0.5]


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_kernels_give_the_same_bits(dtype):
    points, cells, periodic, ids = random_crystals(9, dtype, atoms=40)
    with jax.enable_x64(dtype == "float64"):
        first, *others = (
            search(backend, points, cells, 3.0, 20, periodic=periodic, segment_ids=ids)
            for backend in (CPU, NARROW_CPU, CUDA)
        )
    assert first.counts.max() > 120  # so that a GPU cuts its list back
    assert_same_bits(others, [first, first])


UNUSABLE = {
    "linearly dependent": [[1, 2, 0], [2, 4, 0], [0, 0, 1]],
    "not finite": np.diag([1, np.nan, 1]),
    "two faces 1e-09 apart": np.diag([1, 1, 1e-9]),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_cell_is_refused(cause):
    points, cells = np.zeros((2, 3)), np.float32([np.eye(3), UNUSABLE[cause]])
    with pytest.raises(ValueError, match=f"cell of segment 1 is unusable.*{cause}"):
        jaxknn.periodic_neighbors(points, cells, 1.0, 4, segment_ids=[0, 1])
    found = jaxknn.periodic_neighbors(points, cells, 1.0, 4, segment_ids=[0, 2])
    assert found.counts.tolist() == [6, 0]


def test_a_traced_unusable_cell_is_flagged(backend):
    cells = np.float32([*UNUSABLE.values(), np.zeros((3, 3)), np.eye(3)])
    found = search(backend, np.zeros((5, 3)), cells, 1.0, 2, segment_ids=np.arange(5))
    assert found.counts.tolist() == [MOST] * 4 + [6]
    assert found.indices.tolist() == [[0, -1], [1, -1], [2, -1], [3, -1], [4, 4]]
    assert np.isnan(found.distances[:4, 0]).all() and np.isnan(found.vectors[:4, 0]).all()


@pytest.mark.parametrize(("radius", "count"), [(np.inf, MOST), (1e30, MOST), (np.nan, 0), (-1, 0)])
def test_any_traced_radius_ends(backend, radius, count):
    assert search(backend, np.zeros((1, 3)), np.eye(3), np.float32(radius), 1).counts == count


def test_an_open_row_is_not_read(backend):
    found = search(backend, [[0, 0]], [[1, 0], [np.nan, 0]], 1.0, 3, periodic=np.array([1, 0]) > 0)
    assert found.vectors.tolist() == [[[-1, 0], [1, 0], [0, 0]]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cell": np.ones(3)}, "jnp.diag"),
        ({"points": np.ones((2, 4)), "cell": np.eye(4)}, "at most 3 axes"),
        ({"periodic": [True, False]}, "periodic must broadcast"),
        ({"segment_ids": [0, 0]}, r"\[..., segments, 3, 3\]"),
        ({"radius": -1.0}, "radius"),
        ({"max_neighbors": 5000}, "max_neighbors"),
    ],
)
def test_errors(change, message):
    good = {"points": np.ones((2, 3)), "cell": np.eye(3), "radius": 1.0, "max_neighbors": 4}
    with pytest.raises(ValueError, match=message):
        jaxknn.periodic_neighbors(**good | change)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
def test_forces_and_stress_against_finite_differences(x64, implementation):
    points, cells, periodic, ids = random_crystals(5, "float64", atoms=2)

    @jax.jit
    def energy(points, strain):
        found = jaxknn.periodic_neighbors(
            points + points @ strain,
            cells + cells @ strain,
            3.0,
            32,
            periodic=periodic,
            segment_ids=ids,
            implementation=implementation,
        )
        cutoff = (1 - jnp.minimum(found.distances / 3, 1)) ** 4
        return (cutoff * (1 + found.vectors.prod(-1) ** 2)).sum()

    assert energy(points, np.zeros((3, 3))) > 0.1
    check_grads(energy, (points, np.zeros((3, 3))), order=2, eps=1e-6, atol=1e-6, rtol=1e-6)


def test_batch_axes_and_vmap():
    points, cells, *_ = random_crystals(0, "float32", atoms=1)
    radii = np.float32([1, 2, 3])

    def find(cell, radius):
        return jaxknn.periodic_neighbors(points, cell, radius, 8)

    def each(radii):
        return jax.tree.map(lambda *x: np.stack(x), *map(find, cells[:3], radii))

    assert_close(jax.vmap(find)(cells[:3], radii), each(radii))
    assert_close(find(cells[:3], 2.0), each([2.0] * 3))
