_target_: amnn.Multiplier.load
path: ???
signed: null
bits: null
transpose: false
