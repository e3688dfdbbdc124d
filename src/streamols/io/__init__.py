"""Where rows come from. Start at source.py: what every source gives, and the one loop that scans it.

opening.py picks the source: a frame, or one from files/, kafka/ or engines/. decoder.py gives each cell its type,
row_filter.py applies `where`, and rereading.py reads a source again for a second pass.
"""
