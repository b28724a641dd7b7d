"""One self-contained HTML page that answers "can I trust this?", for a filled table or a ratings model.

`table_page` (in `table`) and `ratings_page` (in `ratings`) return its text.
"""
