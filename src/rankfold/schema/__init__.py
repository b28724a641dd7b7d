"""The front door: what a table or a log is, decided once for the estimators and the commands."""
