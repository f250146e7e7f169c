"""The engine runs one clipping call: it measures the gradients, asks the rules, and applies what they decide.

`schedule.py` plans the call, and `execution.py` runs it. `protocol.py` defines what rules receive and return.
"""
