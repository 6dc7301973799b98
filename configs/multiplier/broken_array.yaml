_target_: amnn.multipliers.broken_array
bits: 8
rows: 2
columns: 6
signed: false
