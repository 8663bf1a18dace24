"""`python -m nnkit`. The tests share its inputs and its measure of error. Nothing here is public."""
