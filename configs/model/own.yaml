# Any function or class that gives a torch module. Add its arguments with +model.NAME=VALUE.
_target_: ???
weights: null
