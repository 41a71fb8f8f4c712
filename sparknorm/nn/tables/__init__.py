"""Raw columns as a net's input.

`raw` reads columns, `profile` summarizes them, `choice` picks one of the `codings` for each, and
`encoder` is the layer. Only `raw` and its users import pyarrow, and only once a table is read.
"""
