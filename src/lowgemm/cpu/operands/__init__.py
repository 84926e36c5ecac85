"""Reading, scanning and packing operands, and the sources that rows of A come from."""
