"""Finds and reads the files of a language model, for `neargpu models add`."""
