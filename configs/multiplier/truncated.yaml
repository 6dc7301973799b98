_target_: amnn.multipliers.truncated
bits: 4
columns: 3
signed: false
