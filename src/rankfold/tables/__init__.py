"""Filling the gaps of a table. `tables.model.fit_table` is the entry; nothing here imports scikit-learn."""
