"""This reads the files of a script that ran under `distclip run`, and says what they prove.

`judge` gives the verdict, from the findings and doubts that the other files make.
"""
