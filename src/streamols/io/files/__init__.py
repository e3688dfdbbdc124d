"""Files and pipes. Start at file_source.py, which joins the files that finding.py lists into one source.

formats.py tells each file's format and reads the typed ones; delimited.py and text_file.py read CSV and JSON Lines.
"""
