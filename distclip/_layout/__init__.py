"""Which groups split each tensor. This layer is local: it reads parameters and wrappers and sends nothing."""
