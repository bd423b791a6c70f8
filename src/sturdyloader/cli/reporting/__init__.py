"""What `sturdyloader report` does with a run log. It imports neither torch nor NumPy.

`finding` lists the files and `reading` turns them into processes. `document` makes the JSON report
from `endings`, `incidents`, `waiting`, `advice` and `series`. `sections` words that for `terminal`
and `page`, and `plots` lays out the page's charts.
"""
