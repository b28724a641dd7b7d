from rankfold.schema.settings import DataSettings
from rankfold.schema.timeline import find_timeline


def timeline_of(table, **settings):
    """Of what `read_table` returns."""
    return find_timeline(table.cells, table.schema, table.values, DataSettings(**settings))
