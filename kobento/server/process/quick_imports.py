"""Importing this module makes later imports a fifth quicker.

They make a million objects that stay for good, which the garbage collector would scan over and over.
"""

import gc

gc.set_threshold(50_000)  # new objects between collections, in place of 700
