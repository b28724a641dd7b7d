"""Real worker processes, on loopback."""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import polars as pl
import pytest
from support.scale import assert_same_model, members, messy_log, timed_log, write_folder, write_ragged_folder

import rankfold as rf
from rankfold.io.options import ReadOptions
from rankfold.ratings import training

distributed = pytest.importorskip("distributed")

import dask.dataframe as dd  # noqa: E402
import psutil  # noqa: E402

from rankfold.ratings.scale import cluster, connection, sampled, worker_pool  # noqa: E402
from rankfold.ratings.scale import folder as folder_module  # noqa: E402

PATIENCE = 240
train = partial(training.train, rank_by="rating")


@pytest.fixture(scope="module")
def client():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "CONNECT_SECONDS", 60)  # for a busy machine
        with connection.local_cluster(2, private=False) as started:
            yield started


@pytest.fixture(scope="module")
def log():
    return messy_log(400, 120)


@pytest.fixture(scope="module")
def folder(log, tmp_path_factory):
    return write_folder(log, tmp_path_factory.mktemp("cluster") / "log")


@pytest.fixture(scope="module")
def expected(log):
    with pytest.warns(UserWarning, match="200 ratings repeat"):
        return rf.Recommender().fit(log)


@pytest.fixture(scope="module")
def by_rating(log):
    with pytest.warns(UserWarning, match="200 ratings repeat"):
        return rf.Recommender(rank_by="rating").fit(log).fit_


def read(client, path):
    return cluster.read_files(client, path, ReadOptions())


def assert_same_fit(fit, expected):
    assert (fit.n_iter, fit.stop_reason) == (expected.n_iter, expected.stop_reason)
    np.testing.assert_allclose(fit.to_dense(), expected.to_dense(), atol=2e-3)


def test_a_local_cluster_listens_on_loopback_only_and_serves_no_pages(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [found for process in processes for found in process.net_connections() if found.status == "LISTEN"]
    assert len(sockets) >= 3
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
    assert not client.cluster.scheduler.http_application.wildcard_router.rules


@pytest.mark.parametrize("form", ["more users", "more items", "one file", "partitioned", "text", "ragged", "clicks"])
def test_the_command_writes_the_model_of_a_fit_in_memory(form, client, log, folder, cli, tmp_path):
    source = tmp_path / "log"
    if form == "more users":
        source = folder
    elif form == "more items":
        write_folder(messy_log(120, 400), source)
    elif form == "clicks":
        write_folder(log.drop("rating"), source)
    elif form == "ragged":
        write_ragged_folder(log, source)
    elif form == "partitioned":
        for (rating,), part in log.drop_nulls().group_by("rating"):
            (source / f"rating={rating}").mkdir(parents=True)
            part.drop("rating").write_parquet(source / f"rating={rating}" / "0.parquet")
    else:
        (log.write_csv if form == "text" else log.write_parquet)(source)
    alone = cli("fit", source, "-o", tmp_path / "memory.npz")
    spread = cli(
        "fit", source, "-o", tmp_path / "cluster.npz", "--store-ratings", "--scheduler", client.scheduler.address
    )
    assert spread.status == 0, spread.err
    assert spread.err.splitlines()[:-1] == alone.err.splitlines()[:-1]
    assert_same_model(tmp_path / "cluster.npz", tmp_path / "memory.npz")


@pytest.mark.parametrize("form", ["typed", "ISO with gaps", "day first", "month first"])
def test_the_latest_of_repeated_ratings_counts(form, client, tmp_path):
    log = cluster.read_files(client, write_folder(timed_log(form), tmp_path / "log"), ReadOptions())
    assert set(log.ratings.tocsr().data) == {4, 5}
    assert log.summary.values.total == 2 * log.repeats


def test_the_ratings_stay_on_the_cluster_and_their_file_serves_for_lists(client, folder, cli, tmp_path, monkeypatch):
    monkeypatch.delattr("rankfold.data.entries.sharded.ShardedMatrix.__getitem__")
    run = cli("fit", folder, "-o", tmp_path / "cluster.npz", "--scheduler", client.scheduler.address)
    assert "--exclude" in run.err
    assert "--exclude" in cli("recommend", tmp_path / "cluster.npz").err
    cli("fit", folder, "-o", tmp_path / "memory.npz")
    for users in ((), ("--user", "u7", "--user", "u30")):
        found, expected = (
            pl.read_csv(cli("recommend", tmp_path / name, "-n", 120, *users, *flags).out.encode())
            for name, flags in {"cluster.npz": ("--exclude", folder), "memory.npz": ()}.items()
        )
        assert set(found["user", "item"].rows()) == set(expected["user", "item"].rows())


def test_recommender_fits_a_dask_frame(client, log, expected, tmp_path):
    frame = dd.from_pandas(log.to_pandas(), npartitions=3)
    frame = dd.concat([frame[frame.item < 0], frame])  # with empty partitions
    for arguments in [(frame,), (frame[["user", "item"]], frame.rating)]:
        with pytest.warns(UserWarning, match="200 ratings repeat"):
            model = rf.Recommender().fit(*arguments)
        model.save(tmp_path / "cluster.npz", ratings=True), expected.save(tmp_path / "memory.npz")
        assert_same_model(tmp_path / "cluster.npz", tmp_path / "memory.npz")
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.recommend("u7").item, expected.recommend("u7").item)
    model.save(tmp_path / "bare.npz")
    assert "ratings_data" not in members(tmp_path / "bare.npz")
    with pytest.raises(rf.InputError, match="partitioned alike"):
        rf.Recommender().fit(frame[["user", "item"]], log["rating"])


@pytest.fixture
def small_sample(monkeypatch):
    """A fifth of `crowd`'s users."""
    monkeypatch.setattr(sampled, "_SAMPLED", 12_000)
    monkeypatch.setattr(folder_module, "_USERS_IN_MODEL", 300)


@pytest.fixture(scope="module")
def crowd():
    """Ratings by 3,000 users in 6 groups, each of which mostly meets its own items; and one more by each, to test."""
    rng = np.random.default_rng(0)
    users, items = rng.normal(0, 0.6, (3000, 3)), rng.normal(0, 0.6, (120, 3))
    rows, cols = np.nonzero(
        rng.random((3000, 120)) < np.where(np.arange(3000)[:, None] % 6 == np.arange(120) % 6, 0.6, 0.1)
    )
    values = 3 + np.sum(users[rows] * items[cols], 1) + rng.normal(0, 0.3, len(rows))
    whole = pl.DataFrame({"user": [f"u{row}" for row in rows], "item": cols, "rating": values.round(1)})
    whole = whole.sample(fraction=1, shuffle=True, seed=0)
    return whole.filter(~pl.col("user").is_first_distinct()), whole.filter(pl.col("user").is_first_distinct())


def written(folder):
    return [pl.read_parquet(folder / name) for name in ("users", "items.parquet", "lists")]


@pytest.mark.parametrize("columns", [2, 3], ids=["clicks", "ratings"])
def test_workers_write_every_users_list_though_the_client_sees_a_sample(columns, client, crowd, small_sample, tmp_path):
    log, test = crowd[0][:, :columns], crowd[1].filter(pl.col("rating") > (columns == 3) * 3)
    rf.Recommender().fit_to_folder(dd.from_pandas(log.to_pandas(), npartitions=3), tmp_path / "out", n=7)
    (users, _, lists), model = written(tmp_path / "out"), rf.Recommender.load(tmp_path / "out" / "model.npz")
    assert sorted(users["user"]) == sorted(set(log["user"]))
    assert (len(lists), len(model.users_)) == (7 * len(users), 300)
    assert lists.join(log, on=["user", "item"]).is_empty()
    np.testing.assert_array_equal(model.fit_.counts[1], np.bincount(log["item"]))
    for user in ("u0", "u1234", "u2999"):
        own, found = log.filter(user=user), lists.filter(user=user)
        alone = model.recommend_new(dict(own[:, 1:].rows()) if columns == 3 else own["item"].to_list(), n=7)
        assert found["item"].to_list() == alone.item.tolist()
        np.testing.assert_allclose(found["prediction", "score"], np.c_[alone.prediction, alone.score], rtol=1e-4)
    in_memory = pl.DataFrame(
        dict(zip(("user", "rank", "item"), rf.Recommender().fit(log).recommend(n=7), strict=False))
    )
    hits, expected = (len(found.join(test, on=["user", "item"])) for found in (lists, in_memory))
    assert hits > 0.93 * expected > 0.25 * len(test)


def test_the_items_are_learned_from_the_users_outside_the_sample(client, crowd, small_sample, tmp_path):
    """The sample alone would leave the items' predictions several times as far from those of a fit in memory."""
    log, test = crowd
    rf.Recommender(rank_by="rating").fit_to_folder(dd.from_pandas(log.to_pandas(), npartitions=3), tmp_path / "out")
    (users, items, _), whole = written(tmp_path / "out"), rf.Recommender(rank_by="rating").fit(log)
    left, right = (
        test[:, [at]].join(side, on=side.columns[0], maintain_order="left")[:, 1:]
        for at, side in enumerate((users, items))
    )
    predictions, expected = np.sum(left.to_numpy() * right.to_numpy(), 1), whole.predict(test[:, :2])
    assert np.std(predictions - expected) < 0.02
    assert rf.Recommender.load(tmp_path / "out" / "model.npz").fit_.noise == pytest.approx(whole.fit_.noise, rel=0.02)


def test_the_command_writes_the_same_folder_and_keeps_it_private(client, crowd, small_sample, cli, tmp_path):
    crowd[0].cast({"item": pl.String}).write_parquet(source := tmp_path / "log.parquet")
    source.chmod(0o600)
    run = cli("fit", source, "-o", tmp_path / "out", "--lists", 3, "--scheduler", client.scheduler.address)
    assert f"Read {len(crowd[0]):,} ratings" in run.err
    assert "by 3,000 users" in run.err
    assert "replaced" not in run.err
    assert not (tmp_path / "out").stat().st_mode & 0o077
    rf.Recommender().fit_to_folder(dd.read_parquet(source), tmp_path / "python", n=3)
    assert all(map(pl.DataFrame.equals, written(tmp_path / "out"), written(tmp_path / "python")))


def test_an_empty_folder_that_was_private_stays_so(client, folder, cli, tmp_path):
    (out := tmp_path / "out").mkdir(0o700)
    assert cli("fit", folder, "-o", out, "--lists", 3, "--scheduler", client.scheduler.address).status == 0
    assert out.stat().st_mode & 0o777 == 0o700


def test_a_folder_is_written_whole_and_over_nothing(client, folder, cli, tmp_path, monkeypatch):
    def refusal(output, *flags):
        run = cli("fit", folder, "-o", output, "--lists", 3, *flags)
        assert run.status == 1
        return run.err

    on_cluster = "--scheduler", client.scheduler.address
    assert "is for a cluster" in refusal(tmp_path / "out")
    assert "would be lost" in refusal(folder, *on_cluster)
    assert "--store-ratings needs every user" in refusal(tmp_path / "out", "--store-ratings", *on_cluster)
    monkeypatch.setattr(type(tmp_path), "is_mount", lambda path: path == tmp_path.resolve())
    assert "mount point" in refusal(tmp_path, *on_cluster)
    monkeypatch.setattr(folder_module, "_KINDS", ("users", "other"))  # so that the workers find no place for lists
    assert "No such file" in refusal(tmp_path / "out", *on_cluster)
    assert not list(tmp_path.iterdir())


def test_weights_of_rows_go_to_the_workers_and_into_the_history(client, log, cli, tmp_path):
    log = log.with_columns(trust=np.random.default_rng(0).lognormal(0, 1, len(log)))
    source = write_folder(log, tmp_path / "log")
    for name, flags in {"memory": (), "cluster": ("--store-ratings", "--scheduler", client.scheduler.address)}.items():
        cli("fit", source, "-o", tmp_path / f"{name}.npz", "--weight", "trust", *flags)
    assert_same_model(tmp_path / "cluster.npz", tmp_path / "memory.npz")
    frame = dd.from_pandas(log.to_pandas(), npartitions=3)
    with pytest.warns(UserWarning, match="200 ratings repeat"):
        model = rf.Recommender().fit(frame[["user", "item", "rating"]], sample_weight=frame["trust"])
    assert_same_fit(model.fit_, (expected := rf.Recommender.load(tmp_path / "memory.npz")).fit_)
    assert_same_fit(*(each.partial_fit([("u7", 999, 4.0)]).fit_ for each in (model, expected)))


def test_a_lost_worker_changes_no_bit_of_the_folder(crowd, small_sample, tmp_path):
    def lose_a_worker(progress):
        if progress.n_iter == 5 and len(own.cluster.workers) == 3:
            own.sync(own.cluster.workers.pop(1).close)

    frame = dd.from_pandas(crowd[0][:, :2].to_pandas(), npartitions=3)
    with threaded_cluster(3) as own:
        rf.Recommender().fit_to_folder(frame, tmp_path / "calm")
        rf.Recommender(callback=lose_a_worker).fit_to_folder(frame, tmp_path / "lost")
        assert len(own.nthreads()) == 2
    assert all(map(pl.DataFrame.equals, written(tmp_path / "calm"), written(tmp_path / "lost")))


def test_x_and_y_may_be_columns_of_one_folder(client, log, expected, tmp_path):
    write_folder(log.with_columns(shop=pl.lit("north"), till=7, aisle=3), tmp_path / "log", 900)
    frame = dd.read_parquet(tmp_path / "log")
    with pytest.warns(UserWarning, match="200 ratings repeat"):
        assert_same_fit(rf.Recommender().fit(frame[["user", "item"]], frame["rating"]).fit_, expected.fit_)


@contextmanager
def threaded_cluster(n_workers, **scheduler):
    how = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    scheduler["dashboard_address"] = "127.0.0.1:0"
    with (
        distributed.LocalCluster(
            n_workers=n_workers, threads_per_worker=1, scheduler_kwargs=scheduler, **how
        ) as started,
        distributed.Client(started) as own,
    ):
        yield own


def test_the_number_of_workers_changes_no_bit_of_either_model(folder):
    found = []
    for n_workers in (1, 3, 5):
        with threaded_cluster(n_workers) as own:
            model = training.train(read(own, folder))
        found.append([model.fit.left, model.fit.right, model.interactions.fit.left, model.interactions.fit.right])
    np.testing.assert_equal(found[1:], [found[0]] * 2)


def test_an_adaptive_cluster_with_no_worker_is_woken(log, expected):
    with threaded_cluster(0) as own:
        own.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=20)
        with pytest.warns(UserWarning, match="200 ratings repeat"):
            assert_same_fit(rf.Recommender().fit(dd.from_pandas(log.to_pandas(), npartitions=2)).fit_, expected.fit_)


def test_a_scheduler_does_not_take_sweeps_for_idleness(log, expected):
    with threaded_cluster(1, idle_timeout="2s"), pytest.warns(UserWarning, match="200 ratings repeat"):
        model = rf.Recommender(callback=lambda progress: time.sleep(4 * (progress.n_iter == 2))).fit(
            dd.from_pandas(log.to_pandas(), npartitions=2)
        )
    assert_same_fit(model.fit_, expected.fit_)


@pytest.mark.parametrize("change", [{"item": pl.col("item").replace(0, 1)}, {"rating": pl.col("rating").replace(1, 2)}])
def test_input_that_changed_before_a_worker_was_lost_stops_the_fit(log, change, tmp_path):
    def rewrite_and_lose_the_worker(progress):
        if progress.n_iter == 2:
            log.with_columns(**change).write_parquet(tmp_path / "log.parquet")
            own.sync(own.cluster.workers.pop(0).close)
            own.cluster.scale(1)

    log.write_parquet(tmp_path / "log.parquet")
    with threaded_cluster(1) as own, pytest.raises(rf.InputError, match="changed while"):
        train(read(own, tmp_path / "log.parquet"), callback=rewrite_and_lose_the_worker)


def test_traffic_does_not_grow_with_the_ratings_and_none_reaches_the_client(client, tmp_path, monkeypatch):
    from distributed.comm import tcp

    moved, unpack = [], tcp.from_frames

    async def counted(frames, deserialize=True, **settings):
        moved.append(sum(memoryview(frame).nbytes for frame in frames))
        return await unpack(frames, deserialize, **settings)

    def note(progress):
        marks.append(len(moved))
        return progress.n_iter == 3

    monkeypatch.setattr(tcp, "from_frames", counted)  # sees all that reaches the client or the scheduler
    rng, largest, totals = np.random.default_rng(0), [], []
    for n_ratings in (30_000, 1_000_000):
        cells = rng.choice(2000 * 1000, n_ratings, replace=False)
        frame = pl.DataFrame({"user": cells // 1000, "item": cells % 1000, "rating": rng.random(n_ratings)})
        frame.write_parquet(tmp_path / f"{n_ratings}.parquet")
        marks, first = [], len(moved)
        train(read(client, tmp_path / f"{n_ratings}.parquet"), callback=note)
        largest.append([size for size in moved[marks[1] : marks[2]] if size > 50_000])
        totals.append(sum(size for size in moved[first:] if size > 50_000))
    assert len(largest[0]) == len(largest[1]) == 1  # one sum for each item, from the first worker
    assert largest[0] == pytest.approx(largest[1], rel=0.01)
    assert totals[1] < totals[0] + 1_000_000  # under a byte a rating


def test_a_checkpoint_from_a_cluster_resumes_on_it(client, folder, by_rating, tmp_path, caplog):
    train(read(client, folder), checkpoint=tmp_path / "state", callback=lambda progress: progress.n_iter == 4)
    assert_same_fit(train(read(client, folder), checkpoint=tmp_path / "state").fit, by_rating)
    assert "after 4 sweeps" in caplog.text


def test_bad_input_is_named(client, log, cli, tmp_path):
    broken = write_folder(log, tmp_path / "broken")
    (broken / "part-02.parquet").write_bytes((broken / "part-02.parquet").read_bytes()[:-50])
    infinite = log.with_columns(rating=pl.when(pl.int_range(pl.len()) == 7000).then(np.inf).otherwise("rating"))
    infinite.write_parquet(tmp_path / "infinite.parquet")
    log.tail(7).write_parquet(tmp_path / "blank.parquet")
    for source, message in {
        broken: "part-02.parquet",
        tmp_path / "infinite.parquet": "row 7001, column 'rating' is infinite",
        tmp_path / "blank.parquet": "has no ratings",
        tmp_path / "absent": f"A worker cannot read {tmp_path / 'absent'}",
        "-": "cannot read standard input",
        os.devnull: "or a pipe",
    }.items():
        run = cli("fit", source, "-o", tmp_path / "model.npz", "--scheduler", client.scheduler.address)
        assert run.status == 1
        assert message in run.err
        assert not (tmp_path / "model.npz").exists()


def test_too_many_ratings_for_the_workers_are_refused(client, folder, monkeypatch):
    monkeypatch.setattr(cluster, "_WORKER_BYTES", 1e12)
    with pytest.raises(rf.InputError, match="Add workers"):
        read(client, folder)


def test_a_worker_killed_in_the_shuffle_and_sweeps_through_the_scheduler(client, folder, by_rating, monkeypatch):
    place_cuts = cluster.sharding.cuts_between

    def kill_and_place_cuts(*arguments):
        psutil.Process(next(iter(client.cluster.workers.values())).pid).kill()
        return place_cuts(*arguments)

    monkeypatch.setattr(cluster.sharding, "cuts_between", kill_and_place_cuts)
    monkeypatch.setattr(client, "direct_to_workers", False)
    assert_same_fit(train(read(client, folder)).fit, by_rating)
    client.wait_for_workers(2, PATIENCE)  # its nanny starts another


def test_a_killed_worker_costs_only_time_and_a_new_one_takes_its_share(client, folder, by_rating, monkeypatch):
    monkeypatch.setattr(connection, "POLL_SECONDS", 0.05)
    undisturbed = train(read(client, folder)).fit
    sizes, start = [], worker_pool.WorkerPool._start_actors

    def counted(self):
        start(self)
        sizes.append(len(self._actors))

    def meddle(progress):
        if progress.n_iter == 4:
            nanny = next(iter(client.cluster.workers.values()))
            nanny.status = distributed.Status.closing_gracefully  # so that it starts no replacement
            psutil.Process(nanny.pid).kill()
        if progress.n_iter == 6:
            client.cluster.scale(3)
            client.wait_for_workers(2, PATIENCE)
            time.sleep(2 * connection.POLL_SECONDS)

    monkeypatch.setattr(worker_pool.WorkerPool, "_start_actors", counted)
    disturbed = train(read(client, folder), callback=meddle).fit
    assert_same_fit(disturbed, by_rating)
    np.testing.assert_array_equal(disturbed.left, undisturbed.left)
    assert sizes[0] == 2 <= sizes[-1]
    assert len(sizes) >= 3


def test_a_cluster_without_workers_is_given_up(client, folder, monkeypatch):
    def stop_all(_):
        client.cluster.scale(0)
        client.sync(client.cluster._correct_state)

    monkeypatch.setattr(connection, "WORKER_WAIT_SECONDS", 0.2)
    with pytest.raises(rf.InputError, match="has had no worker"):
        train(read(client, folder), callback=stop_all)


def test_an_unreachable_scheduler_is_reported(folder, cli, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.3)
    run = cli("fit", folder, "-o", tmp_path / "model.npz", "--scheduler", address)
    assert run.status == 1
    assert f"No Dask scheduler answers at {address}" in run.err


def test_a_cluster_of_our_own_wants_its_key():
    with connection.local_cluster(1) as own:
        assert own.scheduler.address.startswith("tls://")
        assert own.cluster.scheduler.security.require_encryption


def test_workers_starts_and_stops_its_own_cluster(folder, cli, tmp_path):
    command = [sys.executable, "-m", "rankfold", "fit", folder, "-o", tmp_path / "cluster.npz", "--workers", "1"]
    run = subprocess.run([*command, "--store-ratings"], capture_output=True, text=True, timeout=PATIENCE)
    assert run.stderr.splitlines()[-1].startswith("Wrote"), run.stderr
    cli("fit", folder, "-o", tmp_path / "memory.npz")
    assert_same_model(tmp_path / "cluster.npz", tmp_path / "memory.npz")


def test_a_missing_extra_is_named(folder, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    for name in ("cluster", "connection", "worker_pool"):
        monkeypatch.delitem(sys.modules, f"rankfold.ratings.scale.{name}")
        monkeypatch.delattr(f"rankfold.ratings.scale.{name}")
    assert "rankfold[cluster]" in cli("fit", folder, "-o", tmp_path / "model.npz", "--workers", "2").err
