"""What happens, as records. `types` defines them, `bus` delivers them and `text` words them.

It imports only the basic modules, and so neither torch nor NumPy.
"""
