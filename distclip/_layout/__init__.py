"""This layer finds which groups split each tensor. It reads parameters and wrappers, and sends nothing."""
