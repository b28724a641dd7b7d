"""Small seeded tables and logs, of the kinds that users bring."""

from string import ascii_lowercase

import numpy as np
import pandas as pd


def readings(n_rows=300, n_columns=8, noise=0.1, seed=0):
    """A frame of rank 2 plus noise, around 20 and to three decimals, with columns a, b, c and so on."""
    rng = np.random.default_rng(seed)
    values = 20 + rng.normal(size=(n_rows, 2)) @ rng.normal(size=(2, n_columns))
    values += rng.normal(0, noise, values.shape)
    return pd.DataFrame(values.round(3), columns=list(ascii_lowercase[:n_columns]))


def gap_mask(shape, share=0.1, seed=1):
    return np.random.default_rng(seed).random(shape) < share


def with_gaps(frame, share=0.1, seed=1):
    return frame.mask(gap_mask(frame.shape, share, seed))


def star_log(n_users=200, n_items=60, seed=0):
    """Whole stars from 1 to 5 for 30% of the pairs, with text ids and one time stamp."""
    rng = np.random.default_rng(seed)
    user, item = np.nonzero(rng.random((n_users, n_items)) < 0.3)
    liking = rng.normal(size=n_users)[user] * rng.normal(size=n_items)[item]
    stars = np.rint(3 + liking + rng.normal(0, 0.3, len(user))).clip(1, 5)
    ids = {"user": [f"p{at}@example.org" for at in user], "item": [f"f{at}" for at in item]}
    return pd.DataFrame(ids | {"rating": stars, "timestamp": 1_700_000_000})


def numbered_log(n_ratings=6000, n_users=200, n_items=80, seed=0):
    """Ratings of rank 2 with a noise of 0.2, whose users and items are numbered from 0."""
    rng = np.random.default_rng(seed)
    user, item = np.divmod(rng.choice(n_users * n_items, n_ratings, replace=False), n_items)
    liking = np.vecdot(rng.normal(size=(n_users, 2))[user], rng.normal(size=(n_items, 2))[item])
    return pd.DataFrame({"user": user, "item": item, "rating": rng.normal(3 + liking, 0.2).round(2)})


def purchases(n_users=400, n_items=80, stray=0.01, seed=0):
    """Who took what. An id modulo 4 is its group, and users mostly take the items of their own."""
    is_own = np.arange(n_users)[:, None] % 4 == np.arange(n_items) % 4
    user, item = np.nonzero(np.random.default_rng(seed).random(is_own.shape) < np.where(is_own, 0.4, stray))
    return pd.DataFrame({"user": user, "item": item})


def rated_purchases(n_users=400, n_items=80):
    """Users like an item if it is in the same half as they are, where an id's half is `id // 4 % 2`."""
    log = purchases(n_users, n_items, stray=0.08)
    is_liked = log.user // 4 % 2 == log["item"] // 4 % 2
    return log.assign(rating=np.random.default_rng(1).normal(2 + 2 * is_liked, 0.6).round().clip(1, 5))
