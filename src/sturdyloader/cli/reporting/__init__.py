"""What `sturdyloader report` does with a run log. It imports neither torch nor NumPy.

`reading` finds the files and turns them into processes. `document` makes the JSON report, with
`figures` and `advice`. `sections` puts that into words and `plots` into charts, for `display`.
"""
