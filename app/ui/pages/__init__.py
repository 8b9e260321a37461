"""The four pages of the window, and their parts."""
