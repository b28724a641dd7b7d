"""The ratings model under `Recommender` and the commands, free of scikit-learn so that they start quickly.

`ids` turns raw ids into codes, `log` holds the coded ratings, `training` fits them, and `model` answers queries from a
fit and two lists of ids, wherever that fit was made.
"""
