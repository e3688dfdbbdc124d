"""What a live stream adds to the table of states. Start at paths.py, the fit after every row.

A row passes clocks.py, which sets aside wrong times, and then gate.py, which sets aside outliers and keeps each key's
alarm. windows.py is the learner of sliding windows, and delays.py holds late labels back.
"""
