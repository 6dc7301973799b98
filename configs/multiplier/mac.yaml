_target_: amnn.Mac.load
path: ???
signed: null
transpose: false
top: null
parameters: null
ties: null # such as {reset: 0}
output: null
