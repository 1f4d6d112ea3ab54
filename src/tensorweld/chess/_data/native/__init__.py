"""Decoders compiled by numba. Importing any module here needs the `chess` extra.

numba notices a change only in the file of the function it cached, so after editing a module that
the decoders import, delete this folder's `__pycache__`.
"""
