import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import rankfold as rf
from rankfold import planted
from rankfold.kernels.threads import map_blocks, using_threads


def fitted(n_threads=3):
    ratings = planted.ratings(2000, 700, 300_000, np.random.default_rng(0))
    return rf.complete(ratings, callback=lambda progress: progress.n_iter == 3, n_threads=n_threads).left


def test_blocks_really_run_at_once():
    meeting = threading.Barrier(3)
    with using_threads(3):
        assert sorted(map_blocks(lambda _: meeting.wait(60), range(3))) == [0, 1, 2]


def test_a_failing_block_raises_in_the_caller():
    with using_threads(3), pytest.raises(ZeroDivisionError):
        map_blocks(lambda block: 1 / (block - 7), range(20))


def test_blas_is_given_back():
    def blas_threads():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    with using_threads():
        pass
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        with using_threads():
            assert blas_threads() <= {1}
        assert blas_threads() == before


def test_any_thread_count_and_concurrent_callers_give_the_same_bits():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(fitted, [1, 2, 7])
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_fit():
    here = fitted()
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: sys.exit(not np.array_equal(fitted(), here)), daemon=True)
    child.start()
    child.join(200)
    assert child.exitcode == 0
