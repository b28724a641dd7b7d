"""Reading and writing the files that users bring.

`formats/` has a module for each format. Text and worksheets then pass through `layout` (the header), `rows`, `body`
and `numbers`. The ways in are `tables`, `pieces` (a table as a stream), `ratings`, `measurements` and `video`; the way
out for a new table is `frames`.
"""
