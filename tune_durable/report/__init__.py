"""`report`: one page that shows a search. It imports no Ray, and unpickles nothing.

`data` turns an experiment into plain JSON, and `page` joins that with the files in `assets/`,
which draw it in the browser. `server` sends the same page empty, and then what `live` finds.
"""
