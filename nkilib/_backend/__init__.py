"""How a kernel reaches a back end: AWS's SDK, its versions, and what `import nki` gives.

`nkilib/_overlay.py` belongs here by subject. It stays where it is because the finder of every
installed wheel, old ones included, recognises our package by that file.
"""
