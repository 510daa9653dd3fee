"""Kernels in Numba. They are imported only to be compiled, once for a machine.

A kernel does one task of a `Plan`. It reads and writes through pointers, trusts the plan's sizes,
and gives the same bits whichever thread runs it.
"""
