"""The lowering for finite volumes: from a statement to balance laws, and from those to loops over cells.

`laws.py` reads off what is conserved, with its fluxes and sources, and `form.py` does so for a whole statement. Laws of
first order go on through `waves.py` and `ends.py` to the explicit scheme of `muscl.py`. Laws with diffusion go to the
implicit one of `diffusion.py`.
"""
