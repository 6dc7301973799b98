_target_: amnn.multipliers.exact
bits: 8
signed: false
numbers: null # such as float8_e4m3fn
