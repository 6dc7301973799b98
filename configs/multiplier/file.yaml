_target_: amnn.Multiplier.load
path: ???
signed: null
bits: null
transpose: false
top: null
parameters: null # such as {N: 6}
ties: null # such as {mode: 1}
output: null
numbers: null # such as float8_e4m3fn
result: null # such as bfloat16
