"""The two C++ cores, which speed up what the PyTorch device and its engine also do in Python, and their builds."""
