_target_: amnn.Adder.load
path: ???
bits: null # of the whole sum
signed: null
transpose: false
top: null
parameters: null
ties: null # such as {cin: 0}
output: null
