"""The parts of a training step that run as compiled programs, to the bits of the plain path.

`chain` and `criterion` decide what is compiled. The other files import Numba, and so are imported
only once the Numba engine runs a step.
"""
